"""Writing objects as one Git pack, in bounded memory.

`git fast-import` is not used, because it holds a blob twice to find a delta, and a killed one
leaves its temporary pack in the object directory.
"""

import os
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from hashlib import sha1
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pygit2.enums import ObjectType

from settleq.git.command import GitCommand, GitError
from settleq.git.fsync import PendingFsync, fsync_paths
from settleq.git.temporary_files import READ_ONLY_MODE, TemporaryFileWriter

LOW_MEMORY_CONFIG = frozendict(
    {
        "core.bigFileThreshold": "8m",
        "core.deltaBaseCacheLimit": "32m",
        "core.packedGitLimit": "32m",
        "core.packedGitWindowSize": "8m",
    }
)
"""Makes Git stream a large blob, and map only a part of each pack."""
_SAMPLE_FRACTION = 16
_MIN_SAMPLE_BYTES = 512
_MAX_USEFUL_COMPRESSION_RATIO = 0.95


class NewObject(NamedTuple):
    """An object of `size` bytes, which `iter_content` yields in pieces."""

    type: ObjectType
    size: int
    iter_content: Callable[[], Iterable[bytes]]


def iter_pack(objects: Collection[NewObject]) -> Iterator[bytes]:
    """Yield a pack of `objects`, without deltas."""
    checksum = sha1()
    header = struct.pack(">4sII", b"PACK", 2, len(objects))
    for piece in chain([header], chain.from_iterable(map(_iter_packed_object, objects))):
        checksum.update(piece)
        yield piece
    yield checksum.digest()


def install_pack(
    objects: Collection[NewObject], file_writer: TemporaryFileWriter, common_directory: Path
) -> PendingFsync:
    """Pack `objects` with `file_writer`, flush the pack, and move it into `common_directory`.

    It is durable once the returned `fsync` completes. Raises `OSError` if a step fails.
    """
    permissions = file_writer.permissions
    pack_directory = permissions.create_directory(common_directory / "objects" / "pack")
    with file_writer.create_directory() as directory:
        pack_file, index_file = directory / "new.pack", directory / "new.idx"
        with pack_file.open("xb") as file:
            file.writelines(iter_pack(objects))
        git = GitCommand(
            directory,
            environment={"GIT_DIR": str(common_directory)},
            config={**LOW_MEMORY_CONFIG, "pack.indexVersion": "2"},
        )
        try:
            pack_name = git.read_text("index-pack", "--no-rev-index", pack_file)
        except GitError as error:  # As a `SetupError`, it would stop the owner.
            raise OSError(str(error)) from None
        for path in (pack_file, index_file):
            path.chmod(pack_file.stat().st_mode & READ_ONLY_MODE)
            permissions.apply(path)
        fsync_paths([pack_file, index_file])
        for path in (pack_file, index_file):  # Git sees a pack once it has an index.
            os.rename(path, pack_directory / f"pack-{pack_name}{path.suffix}")  # noqa: PTH104
    return PendingFsync([pack_directory, pack_directory.parent])


def _iter_packed_object(new_object: NewObject) -> Iterator[bytes]:
    yield _encode_object_header(new_object.type, new_object.size)
    pieces = iter(new_object.iter_content())
    first_piece = next(pieces, b"")
    compressor = zlib.compressobj(level=1 if _is_compressible(first_piece) else 0, memLevel=5)
    for piece in chain([first_piece], pieces):
        yield compressor.compress(piece)
    yield compressor.flush()


def _encode_object_header(object_type: ObjectType, size: int) -> bytes:
    """Encode the type with the low 4 bits of `size`, and then 7 more bits in each byte."""
    header = bytearray([object_type << 4 | size & 0x0F])
    size >>= 4
    while size:
        header[-1] |= 0x80
        header.append(size & 0x7F)
        size >>= 7
    return bytes(header)


def _is_compressible(piece: bytes) -> bool:
    """Guess from a sample. Compressing media or an archive again is slow, and saves nothing."""
    sample_size = len(piece) // _SAMPLE_FRACTION
    if sample_size < _MIN_SAMPLE_BYTES:
        return True
    compressed_size = len(zlib.compress(piece[-sample_size:], level=1))
    return compressed_size < _MAX_USEFUL_COMPRESSION_RATIO * sample_size
