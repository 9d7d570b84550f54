"""Reading lines and byte counts from a stream that arrives in pieces of any size."""

from collections.abc import Iterable, Iterator

_MAX_PIECE_BYTES = 1024 * 1024


class PieceReader:
    """A reader of the concatenation of `pieces`. It holds one of them at a time."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._piece = b""
        self._offset = 0

    def is_at_end(self) -> bool:
        """Return whether every byte has been read."""
        if self._offset == len(self._piece):
            self._piece, self._offset = next(self._pieces, b""), 0
        return not self._piece

    def read_line(self, max_bytes: int) -> bytes:
        """Return the bytes up to and including the next newline, but at most `max_bytes`."""
        line = b""
        while len(line) < max_bytes and not line.endswith(b"\n") and not self.is_at_end():
            limit = self._offset + max_bytes - len(line)
            end = self._piece.find(b"\n", self._offset, limit) + 1 or limit
            line += self._take_bytes(end - self._offset)
        return line

    def iter_bytes(self, size: int) -> Iterator[bytes]:
        """Yield the next `size` bytes in pieces. Raises `EOFError` if the stream has fewer."""
        while size:
            if self.is_at_end():
                raise EOFError
            piece = self._take_bytes(min(size, _MAX_PIECE_BYTES))
            size -= len(piece)
            yield piece

    def _take_bytes(self, max_bytes: int) -> bytes:
        piece = self._piece[self._offset : self._offset + max_bytes]
        self._offset += len(piece)
        return piece
