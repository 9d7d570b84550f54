"""Uploads: content that is sent in chunks before the admission that names it."""

from typing import Annotated

from msgspec import Meta

from settleq.protocol.values import DIGEST_FORMAT, Digest, StrictStruct

MAX_CHUNK_BYTES = 2 * 1024 * 1024
MAX_CHUNK_COUNT = 1024
UPLOAD_TTL_SECONDS = 3600
"""The time from an operation's last `upload` until the chunks that it does not name expire."""


class Upload(StrictStruct, frozen=True):
    """A stream of `size` bytes. `chunks` has the SHA-256 of each of its chunks, in order."""

    size: Annotated[int, Meta(ge=1, le=MAX_CHUNK_BYTES * MAX_CHUNK_COUNT)]
    chunks: Annotated[
        tuple[Annotated[Digest, DIGEST_FORMAT], ...], Meta(min_length=1, max_length=MAX_CHUNK_COUNT)
    ]
