"""Ranges of a file's exact bytes, so that no process holds the whole of a large file."""

from collections.abc import Generator
from pathlib import Path

import pygit2
from pygit2.enums import FileMode

from settleq.git.command import GitCommand
from settleq.git.packfiles import LOW_MEMORY_CONFIG
from settleq.protocol.reads import MAX_RANGE_BYTES, FileRange, ReadRange
from settleq.protocol.values import Head

_MAX_OPEN_STREAMS = 8


class RangeReader:
    """Reads ranges of the blobs in the repository `git`.

    A compressed blob can only be read from its start, so each large one is streamed from a Git
    process, which is kept for the next range.
    """

    def __init__(self, git: pygit2.Repository) -> None:
        self._git = git
        self._command = GitCommand(
            Path(git.path),
            environment={"GIT_DIR": git.path, "GIT_NO_REPLACE_OBJECTS": "1"},
            config=LOW_MEMORY_CONFIG,
        )
        self._streams: dict[tuple[str, int], Generator[bytes]] = {}
        """The unfinished streams by their blob id and their next offset, oldest first."""

    def read_range(self, head: Head, entry: pygit2.Object, request: ReadRange) -> FileRange:
        """Execute `request`, whose path is the file or symlink `entry` at `head`."""
        blob_id, size = str(entry.id), self._git.odb.read_header(entry.id)[1]
        offset = min(request.offset, size)
        if size <= MAX_RANGE_BYTES:
            data = entry.read_raw()[offset:]
        else:
            data = self._read_streamed_range(blob_id, offset, size)
        return FileRange(
            head,
            request.path,
            blob_id,
            executable=entry.filemode == FileMode.BLOB_EXECUTABLE,
            symlink=entry.filemode == FileMode.LINK,
            size=size,
            offset=offset,
            data=data,
        )

    def _read_streamed_range(self, blob_id: str, offset: int, size: int) -> bytes:
        stream = self._streams.pop((blob_id, offset), None) or self._iter_ranges(blob_id, offset)
        data = next(stream, b"")
        if len(data) != min(MAX_RANGE_BYTES, size - offset):
            raise KeyError(blob_id)
        if offset + len(data) < size:
            self._streams[blob_id, offset + len(data)] = stream
        else:
            stream.close()
        if len(self._streams) > _MAX_OPEN_STREAMS:
            self._streams.pop(next(iter(self._streams))).close()
        return data

    def _iter_ranges(self, blob_id: str, offset: int) -> Generator[bytes]:
        with self._command.open_process("cat-file", "blob", blob_id) as (_, output):
            while offset and (skipped := output.read(min(offset, MAX_RANGE_BYTES))):
                offset -= len(skipped)
            while data := output.read(MAX_RANGE_BYTES):
                yield data
