"""The rules for artifacts: storing an input and its preview, referencing them, and erasure."""

from collections.abc import Container

import msgspec

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.facts import Artifact, InputArtifacts
from settleq.core.previews import build_preview
from settleq.core.rules.uploads import validate_upload
from settleq.core.rules.validation import validate_same_body
from settleq.core.subjects import build_stored_subject
from settleq.protocol import replies
from settleq.protocol.canonical_json import compute_digest, encode_canonical
from settleq.protocol.commands import Admit, Reference, Store
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import RejectedError
from settleq.protocol.text import quote_truncated
from settleq.protocol.tool_validation import validate_new_input
from settleq.protocol.tools import get_tool_upload
from settleq.protocol.values import OperationId, TimestampMicros

_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def record_input(
    workspace: WorkspaceAggregate, subject: str, command: Admit | Store, request: ValidatedCommand
) -> InputArtifacts:
    """Add the body and the preview of `command` to `workspace` as artifacts of `subject`.

    The caller must then record the fact that references the returned artifacts. Raises
    `RejectedError` with `bad_path`, or with `bad_artifact` if its upload is incomplete.
    """
    validate_new_input(command.args)
    if upload := get_tool_upload(command.args):
        assert isinstance(command, Admit), "decoding rejects a `store` that names an upload"
        validate_upload(workspace, command.operation, upload)
    preview_bytes = build_preview(command).encode()
    body = Artifact(f"{subject}/input", request.digest, len(request.artifact))
    preview = Artifact(f"{subject}/preview", compute_digest(preview_bytes), len(preview_bytes))
    workspace.new_artifacts |= {body: request.artifact, preview: preview_bytes}
    return InputArtifacts(command.tool, request.paths, body, preview, upload)


def apply_store(
    workspace: WorkspaceAggregate, command: Store, request: ValidatedCommand, now: TimestampMicros
) -> replies.Stored:
    """Store the input of `command` in `workspace`, and return the reply with its reference.

    Raises `RejectedError` with `conflict` or `bad_path`.
    """
    subject = build_stored_subject(command.id)
    event = workspace.find_event(subject, facts.Stored)
    adopted = event is not None
    if event is None:
        workspace.validate_projections()
        event = facts.Stored(command.id, record_input(workspace, subject, command, request))
        workspace.record_event(event, now)
    validate_same_body(
        event.input.body.digest, request, parameter="id", value=command.id, recorded_action="stored"
    )
    return replies.Stored(adopted=adopted, stored=_build_reference(event))


def load_stored_input(workspace: WorkspaceAggregate, reference: Reference) -> InputArtifacts:
    """Return the stored input that `reference` identifies in `workspace`.

    Raises `RejectedError` with `bad_artifact` if it is unknown, has other digests, or has no body.
    """
    event = workspace.find_event(build_stored_subject(reference.id), facts.Stored)
    if event is None:
        reason = "was never stored in this workspace. Store it first"
    elif _build_reference(event) != reference:
        reason = "was stored with different digests. Copy them from the `stored` reply"
    elif not workspace.has_input(event.input):
        reason = "has been erased or is missing. Store it again with a new id"
    else:
        return event.input
    raise RejectedError("bad_artifact", f"`stored` input {reference.id} {reason}.")


def record_erasure(
    workspace: WorkspaceAggregate, subject: str, actor: str, now: TimestampMicros
) -> list[Artifact]:
    """Record that `actor` erased `subject`, and return the artifacts whose bodies to delete.

    A repeated erasure records nothing. Raises `RejectedError` with `not_admitted` unless `subject`
    is a stored input or an ended operation of `workspace`, and `CorruptError` if that is corrupt.
    """
    workspace.validate_projections()
    if stored_event := workspace.find_event(subject, facts.Stored):
        artifacts_to_erase = [stored_event.input.body, stored_event.input.preview]
    else:
        artifacts_to_erase = _list_erasable_artifacts(workspace, OperationId(subject))
    if not workspace.find_event(subject, facts.Erased):
        workspace.record_event(facts.Erased(subject, actor), now)
    return artifacts_to_erase


def validate_inputs_not_in_use(
    workspace: WorkspaceAggregate, erased_subjects: Container[str]
) -> None:
    """Check that no holder or waiter of `workspace` has its input in `erased_subjects`.

    Raises `RejectedError` with `not_admitted` if one does, and `CorruptError` if the wait queue is
    corrupt.
    """
    state = workspace.state
    pending_ids = [state.holder] if state.holder else []
    waiter_id = state.first_waiter_id
    while waiter_id is not None:
        pending_ids.append(waiter_id)
        waiter_id = workspace.wait_queue.validate_node(state, waiter_id).next_id
    for operation_id in pending_ids:
        request = workspace.get_operation(operation_id).request
        if request and request.input.body.subject in erased_subjects:
            raise RejectedError(
                "not_admitted",
                f"Operation {operation_id} has not ended, and its input is"
                f" {request.input.body.subject}. Wait until it ends, or cancel it.",
            )


def build_recorded_admission(event: facts.Requested, input_body: bytes) -> bytes:
    """Rebuild the `admit` command of `event` from `input_body`, as canonical JSON.

    A stored input is inlined, so the result has `tool` and `args` instead of `stored`.
    """
    fields: dict[str, object] = dict(_decode_raw_fields(input_body))
    fields.pop("id", None)
    fields |= {
        "type": "admit",
        "operation": event.operation,
        "base": event.base,
        "deadline": event.deadline,
        "max_result_bytes": event.max_result_bytes,
        "episode": event.episode,
    }
    return encode_canonical({name: value for name, value in fields.items() if value is not None})


def _list_erasable_artifacts(
    workspace: WorkspaceAggregate, operation_id: OperationId
) -> list[Artifact]:
    operation = workspace.get_operation(operation_id)
    if operation.status == "unknown":
        raise RejectedError(
            "not_admitted",
            f"Workspace {workspace.id} has no operation or stored input"
            f" {quote_truncated(operation_id, 140)}. Check its id.",
        )
    if operation.end_event is None:
        raise RejectedError(
            "not_admitted",
            f"Operation {operation_id} is {operation.status}, and only an ended operation can be"
            " erased. Wait until it ends, or cancel it.",
        )
    # A stored input has its own subject, because several operations can reference it.
    return [artifact for artifact in operation.list_artifacts() if artifact.subject == operation_id]


def _build_reference(event: facts.Stored) -> Reference:
    return Reference(event.id, event.input.body.digest, event.input.preview.digest)
