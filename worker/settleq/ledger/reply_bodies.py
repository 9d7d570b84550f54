"""The results, inputs and chunks that a batch's replies carry, or why one is unavailable."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.facts import Artifact
from settleq.core.operation_state import OperationState
from settleq.core.rules import artifacts, uploads
from settleq.ledger.backends.base import Row
from settleq.ledger.reader import BodyUnavailable, SqlLedgerReader, build_artifact_key
from settleq.ledger.row_changes import build_binding_row
from settleq.protocol.commands import DownloadChunk
from settleq.protocol.replies import DeliveryResult, OperationReply

MAX_REPLY_BODY_BYTES = 4 * 1024 * 1024
"""The size of requested bodies that ends a batch, because small commands can have large replies."""

MISSING_BINDING = BodyUnavailable("missing", "it is missing, or disagrees with the fact")

type _Part = Literal["input", "preview", "result", "binding"]
type _BodyRequest = tuple[int, _Part, WorkspaceAggregate, facts.Requested, Artifact]
"""The index of a `DeliveryResult`, the part of its reply, and where that part's body comes from."""


class ReplyBodyLoader:
    """The bodies that a batch's replies need, which are loaded from `reader` in one query."""

    def __init__(self, reader: SqlLedgerReader) -> None:
        self._reader = reader
        self._body_requests: list[_BodyRequest] = []
        self._expected_bindings: list[tuple[int, Row]] = []
        self._requested_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._requested_bytes > MAX_REPLY_BODY_BYTES

    def request_bodies(
        self, index: int, workspace: WorkspaceAggregate, operation: OperationState, with_input: bool
    ) -> None:
        """Request the result of `operation`, if it has one, for the reply at `index`.

        `with_input` requests its input too. The preview and the binding are then checked, as
        evidence that the operation was admitted on exactly that input.
        """
        request, grant = operation.request, operation.grant
        if request is None:
            return
        parts: dict[_Part, Artifact] = (
            {"input": request.input.body, "preview": request.input.preview} if with_input else {}
        )
        if isinstance(operation.end_event, facts.Settled):
            parts["result"] = operation.end_event.result
        self._requested_bytes += sum(map(len, request.input.paths))
        for part, artifact in parts.items():
            self._requested_bytes += artifact.size
            self._body_requests.append((index, part, workspace, request, artifact))
        if with_input and grant and workspace.is_committed(grant.position):
            self._expected_bindings.append((index, build_binding_row(workspace.id, operation)))

    def load_chunk(self, workspace: WorkspaceAggregate, command: DownloadChunk) -> bytes:
        """Return the chunk that `command` reads, or raise `RejectedError` with `bad_artifact`."""
        key = command.operation, command.digest
        body = workspace.new_chunks.get(key) or self._reader.load_chunk((workspace.id, *key))
        if isinstance(body, BodyUnavailable):
            raise uploads.build_unavailable_chunk_error(command, body.reason)
        self._requested_bytes += len(body)
        return body

    def attach_bodies(self, results: list[DeliveryResult]) -> None:
        """Update `results` in place with each requested body, or mark it as unavailable."""
        if not self._body_requests:
            return
        stored_bodies = self._reader.load_bodies(
            {
                build_artifact_key(workspace.id, artifact)
                for _, _, workspace, _, artifact in self._body_requests
                if artifact not in workspace.new_artifacts
            }
        )
        for index, part, workspace, request, artifact in self._body_requests:
            body = (
                workspace.new_artifacts.get(artifact)
                or stored_bodies[build_artifact_key(workspace.id, artifact)]
            )
            if isinstance(body, BodyUnavailable):
                results[index] = _mark_unavailable(results[index], part, body)
            elif part != "preview":
                content = msgspec.Raw(
                    artifacts.build_recorded_admission(request, body) if part == "input" else body
                )
                reply = replace(results[index].reply, **{part: content})
                results[index] = replace(results[index], reply=reply)
        expected_rows = {row for _, row in self._expected_bindings}
        missing_rows = set(self._reader.list_missing_bindings(expected_rows))
        for index, row in self._expected_bindings:
            if row in missing_rows:
                results[index] = _mark_unavailable(results[index], "binding", MISSING_BINDING)


def _mark_unavailable(
    result: DeliveryResult, part: _Part, cause: BodyUnavailable
) -> DeliveryResult:
    reply = result.reply
    assert isinstance(reply, OperationReply), "only an operation's reply has bodies"
    if cause.kind == "erased":
        return replace(result, reply=replace(reply, erased=(*reply.erased, part)))
    reason = reply.why_unavailable or f"The {part} is unavailable: {cause.reason}."
    reply = replace(reply, unavailable=(*reply.unavailable, part), why_unavailable=reason)
    return replace(result, reply=reply)
