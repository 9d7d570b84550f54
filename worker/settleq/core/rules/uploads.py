"""The rules for uploads: content that arrives in chunks before the admission that names it.

A chunk belongs to one operation id, and storing it records no fact. The operation's request lists
the digests of its chunks, which makes them evidence. Any other chunk expires.
"""

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.rules.replies import build_refused_reply
from settleq.protocol import replies
from settleq.protocol.commands import DownloadChunk, UploadChunk
from settleq.protocol.errors import RejectedError
from settleq.protocol.uploads import UPLOAD_TTL_SECONDS, Upload
from settleq.protocol.values import OperationId, TimestampMicros


def apply_upload(
    workspace: WorkspaceAggregate, command: UploadChunk, now: TimestampMicros
) -> replies.Uploaded | replies.Refused:
    """Store the chunk of `command`, and restart the TTL of all of its operation's chunks.

    An operation that has a fact accepts no more chunks, so a retry cannot undo an erasure. Raises
    `RejectedError` with `conflict` if it was requested without this chunk.
    """
    workspace.validate_projections()
    operation_id, digest = command.operation, command.digest
    operation = workspace.get_operation(operation_id)
    if operation.status == "unknown":
        adopted = bool(workspace.find_chunk_sizes(operation_id, [digest]))
        if not adopted:
            workspace.new_chunks[operation_id, digest] = command.data
        expiry_time = TimestampMicros(now + UPLOAD_TTL_SECONDS * 1_000_000)
        workspace.upload_expiry_times[operation_id] = expiry_time
        return replies.Uploaded(adopted=adopted)
    if operation.upload and digest in operation.upload.chunks:
        return replies.Uploaded(adopted=True)
    if operation.digest is None and isinstance(operation.end_event, facts.Refused):
        return build_refused_reply(operation.end_event.code, adopted=False)  # A `cancel` was first.
    raise RejectedError(
        "conflict",
        f"`operation` {operation_id} was already requested by a command that does not name this"
        " chunk. Repeat that command exactly, or use a new id.",
    )


def apply_download(workspace: WorkspaceAggregate) -> replies.Chunk:
    """Return the reply to a `download`, with `data` left empty for the ledger to load."""
    workspace.validate_projections()
    return replies.Chunk(adopted=False, data=b"")


def validate_upload(
    workspace: WorkspaceAggregate, operation_id: OperationId, upload: Upload
) -> None:
    """Raise `RejectedError` with `bad_artifact` unless `operation_id` has all of `upload`."""
    sizes = workspace.find_chunk_sizes(operation_id, upload.chunks)
    if missing_indexes := [
        index for index, digest in enumerate(upload.chunks) if digest not in sizes
    ]:
        raise RejectedError(
            "bad_artifact",
            f"`upload` names {len(missing_indexes)} chunk(s) that operation {operation_id} has not"
            f" uploaded or that have expired, the first at index {missing_indexes[0]}. Upload them,"
            " and send this command again.",
        )
    if (total_size := sum(sizes[digest] for digest in upload.chunks)) != upload.size:
        raise RejectedError(
            "bad_artifact",
            f"`upload.size` is {upload.size}, but its chunks have {total_size} bytes. Correct it.",
        )


def build_unavailable_chunk_error(command: DownloadChunk, reason: str) -> RejectedError:
    """Return the rejection of `command`, whose chunk cannot be read for `reason`."""
    return RejectedError(
        "bad_artifact",
        f"The chunk {command.digest} of operation {command.operation} is unavailable: {reason}.",
    )
