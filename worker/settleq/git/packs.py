"""Streaming the pack of one accepted commit."""

import os
import selectors
from collections.abc import Generator

from settleq.git.command import GitCommand
from settleq.internal.deadline import Deadline
from settleq.protocol.reads import MAX_PACK_PIECE_BYTES, PackPiece
from settleq.protocol.values import Head

BOUNDED_MEMORY_CONFIG = frozendict(
    {
        "core.bigFileThreshold": "16m",
        "core.deltaBaseCacheLimit": "32m",
        "core.packedGitLimit": "64m",
        "core.packedGitWindowSize": "16m",
    }
)
"""By default, Git maps whole packs into memory, and loads every blob under 512 MiB."""
_PIECE_TIMEOUT_SECONDS = 0.5
"""Shorter than the time after which a client resends its request."""


def iter_pack_pieces(
    git: GitCommand, head: Head, have: Head | None, *, commit_only: bool
) -> Generator[PackPiece]:
    """Yield the pack that `FetchPack` describes, or raise `GitError`.

    Git blocks on its pipe until the next piece is requested. Closing the generator kills it.
    """
    # Stored deltas are reused. A search for new ones would cost more than it saves.
    options = ["--stdout", "--quiet", "--delta-base-offset", "--window=0", "--compression=1"]
    lines = [str(head.commit)]
    if not commit_only:
        options.append("--revs")
        lines = [f"--shallow {head.commit}", head.commit, *([f"^{have.tree}"] if have else [])]
    with git.derive(config=BOUNDED_MEMORY_CONFIG).open_process("pack-objects", *options) as pipes:
        stdin, stdout = pipes
        stdin.write("".join(f"{line}\n" for line in lines).encode())
        stdin.close()
        while not (piece := _read_piece(stdout.fileno())).is_last:
            yield piece
    yield piece  # Only now is Git known to have succeeded.


def _read_piece(descriptor: int) -> PackPiece:
    data, deadline = bytearray(), Deadline(_PIECE_TIMEOUT_SECONDS)
    with selectors.PollSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        while len(data) < MAX_PACK_PIECE_BYTES and selector.select(deadline.remaining_seconds):
            if not (block := os.read(descriptor, MAX_PACK_PIECE_BYTES - len(data))):
                return PackPiece(bytes(data), is_last=True)
            data += block
    return PackPiece(bytes(data))
