"""Uploading content in chunks before the admission that names it, and downloading it again.

Only a few chunks are in memory or in Redis at any time.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing

from settleq.broker.transport import run_sync
from settleq.client.session import Session
from settleq.protocol import replies
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import DownloadChunk, UploadChunk
from settleq.protocol.errors import ArgumentError, RefusedError, RejectedError, WorkspaceError
from settleq.protocol.uploads import MAX_CHUNK_BYTES, MAX_CHUNK_COUNT, Upload
from settleq.protocol.values import Digest, OperationId, WorkspaceId
lazy from settleq.client.sync_client import Client


def compute_upload(pieces: Iterable[bytes]) -> Upload:
    """Return what `send_upload` would return for `pieces`, and send nothing."""
    chunker = _Chunker()
    for _ in chunker.iter_chunks(pieces):
        pass
    return chunker.build_upload()


async def send_upload(
    session: Session,
    workspace_id: WorkspaceId,
    operation_id: OperationId,
    pieces: Iterable[bytes],
    timeout: float,
    on_progress: Callable[[int], object] | None = None,
) -> Upload:
    """Upload the concatenation of `pieces` for `operation_id`, and return its description.

    The result does not depend on the sizes of `pieces`, and repeating the call is safe. `timeout`
    applies to each chunk. `on_progress` receives the size of each chunk once it is stored.

    Raises `ArgumentError` if `pieces` is empty, `RefusedError` if the operation was cancelled, and
    `RejectedError` if the content is too large or the operation was requested with other content.
    """
    chunker = _Chunker()
    commands = (
        UploadChunk(workspace=workspace_id, operation=operation_id, digest=digest, data=chunk)
        for digest, chunk in chunker.iter_chunks(pieces)
    )
    stream = session.stream_requests(commands, timeout, replies.Uploaded | replies.Refused)
    reply_count = 0
    async with aclosing(stream):
        async for reply in stream:
            if isinstance(reply, replies.Refused):
                raise RefusedError(reply.code, reply.message)
            if on_progress:
                on_progress(chunker.sizes[reply_count])
            reply_count += 1
    return chunker.build_upload()


def iter_upload(
    client: Client, workspace_id: WorkspaceId, operation_id: OperationId, upload: Upload
) -> Iterator[bytes]:
    """Download the chunks of `upload` in order, and yield each once its digest is verified.

    Raises `WorkspaceError` with `evidence_unavailable` if one is missing, erased or altered.
    """
    commands = (
        DownloadChunk(workspace=workspace_id, operation=operation_id, digest=digest)
        for digest in upload.chunks
    )
    stream = client.session.stream_requests(commands, client.timeout, replies.Chunk)
    try:
        for digest in upload.chunks:
            chunk = run_sync(anext(stream)).data
            if compute_digest(chunk) != digest:
                raise WorkspaceError(
                    "evidence_unavailable",
                    f"The chunk {digest} of operation {operation_id} does not match its digest."
                    " Run `settleq verify`.",
                )
            yield chunk
    except RejectedError as error:
        if error.code != "bad_artifact":
            raise
        raise WorkspaceError("evidence_unavailable", error.message) from None
    finally:
        run_sync(stream.aclose())


class _Chunker:
    """The division of one stream into chunks, all but the last of `MAX_CHUNK_BYTES`."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._digests: list[Digest] = []

    def iter_chunks(self, pieces: Iterable[bytes]) -> Iterator[tuple[Digest, bytes]]:
        """Yield each chunk of the concatenation of `pieces`, with its digest."""
        buffer = bytearray()
        for piece in pieces:
            remainder = memoryview(piece)
            while len(remainder) >= (free_bytes := MAX_CHUNK_BYTES - len(buffer)):
                buffer += remainder[:free_bytes]
                remainder = remainder[free_bytes:]
                yield self._add_chunk(buffer.take_bytes())
            buffer += remainder
        if buffer:
            yield self._add_chunk(buffer.take_bytes())

    def build_upload(self) -> Upload:
        if not self._digests:
            raise ArgumentError("`pieces` has no bytes. An upload needs at least one.", "pieces")
        return Upload(sum(self.sizes), tuple(self._digests))

    def _add_chunk(self, chunk: bytes) -> tuple[Digest, bytes]:
        if len(self._digests) == MAX_CHUNK_COUNT:
            raise RejectedError(
                "too_large",
                f"`pieces` is over the limit of {MAX_CHUNK_BYTES * MAX_CHUNK_COUNT} bytes. Split"
                " the change into smaller ones.",
            )
        self.sizes.append(len(chunk))
        self._digests.append(compute_digest(chunk))
        return self._digests[-1], chunk
