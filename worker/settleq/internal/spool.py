"""Temporary storage on disk for content that is too large for memory."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

_PIECE_BYTES = 1024 * 1024


class Spool:
    """An unnamed file in `directory`. Its space is freed with its last reader, or by a crash."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, _close_file, self._file)

    def append(self, pieces: Iterable[bytes]) -> Callable[[], Iterator[bytes]]:
        """Store `pieces`, and return a function that yields their bytes. Raises `OSError`."""
        start = self._size
        for piece in pieces:
            self._size += self._file.write(piece)
        return partial(Spool._iter_range, self, start, self._size)

    def _iter_range(self, start: int, end: int) -> Iterator[bytes]:
        self._file.flush()
        for offset in range(start, end, _PIECE_BYTES):
            yield os.pread(self._file.fileno(), min(_PIECE_BYTES, end - offset), offset)


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # The disk is full, and nothing will read the buffered bytes.
        file.close()
