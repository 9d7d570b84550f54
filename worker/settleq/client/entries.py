"""Changes to any kind of Git entry, and the choice between sending them inline and uploading."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from settleq.client.type_validation import validate_command_arguments
from settleq.internal.piece_reader import PieceReader
from settleq.protocol.entries import EntryValidator
from settleq.protocol.entry_stream import encode_entries
from settleq.protocol.errors import ArgumentError, RejectedError
from settleq.protocol.path_quoting import canonicalize_path, decode_path, encode_path
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import MAX_FILES, SUBMODULE_MODE, Apply, ApplyEntry
from settleq.protocol.uploads import Upload

# A retry must take the same form as the first attempt, so this value cannot change.
_MAX_INLINE_BYTES = 1024 * 1024
_MIN_BYTES_PER_SECOND = 2 * 1024 * 1024
_MIN_ENTRIES_PER_SECOND = 1000


class EntryUpdate(msgspec.Struct, frozen=True, gc=False):
    """A change of the entry at `path`, in which an undecodable byte is a lone surrogate.

    `old` and `new` are a mode, such as `0o100644`, and an object id. None means absent.
    """

    path: str
    old: tuple[int, str] | None
    """The precondition. Only files, symlinks and submodules count, so a directory is absent."""
    new: tuple[int, str] | None
    size: int = 0
    """The size of the new content in bytes."""
    source_path: str | None = None
    """A path of the base that has the blob of `new`, which then is not sent."""

    @property
    def needs_content(self) -> bool:
        """Whether the bytes of `new` must be sent."""
        if self.new is None or self.source_path is not None:
            return False
        return self.new[0] != int(SUBMODULE_MODE, 8)


type ContentReader = Callable[[Sequence[EntryUpdate]], Iterable[bytes]]
"""Yields the bytes of the given updates in order, in pieces of any size. It may be called twice."""


class EntryBatch:
    """The validated `entries` of one change. `read_contents` yields the bytes of their `size`s.

    The constructor raises `RejectedError` for an invalid entry, or a change that exceeds a limit.
    """

    def __init__(
        self,
        entries: Sequence[ApplyEntry],
        read_contents: Callable[[], Iterable[bytes]],
        *,
        is_cleaned: bool = False,
    ) -> None:
        if not entries:
            raise RejectedError("malformed", "The change has no files. Pass at least one.")
        EntryValidator(is_uploaded=True).validate_all(entries)
        self._entries = entries
        self._read_contents = read_contents
        self._is_cleaned = is_cleaned or None
        self._size = sum(
            (entry.size or 0) + len(entry.path) + len(entry.source or "") for entry in entries
        )

    @classmethod
    def from_updates(
        cls, updates: Iterable[EntryUpdate], read_contents: ContentReader, *, is_cleaned: bool
    ) -> EntryBatch:
        """Build the batch of `updates`, which keep their order."""
        updates = list(updates)
        entries = _convert_updates(updates)
        updates_with_content = [update for update in updates if update.needs_content]
        return cls(
            entries,
            lambda: read_contents(updates_with_content) if updates_with_content else (),
            is_cleaned=is_cleaned,
        )

    @property
    def fits_inline(self) -> bool:
        """Whether one command carries the entries."""
        return len(self._entries) <= MAX_FILES and self._size <= _MAX_INLINE_BYTES

    @property
    def max_build_seconds(self) -> int:
        """How long a slow owner takes to download and store the entries."""
        return self._size // _MIN_BYTES_PER_SECOND + len(self._entries) // _MIN_ENTRIES_PER_SECOND

    def build_inline_tool(self) -> Apply:
        """Build the tool that contains the entries."""
        entries = (_inline_content(entry, pieces) for entry, pieces in self._iter_contents())
        return Apply(entries=tuple(entries), cleaned=self._is_cleaned)

    def iter_upload(self) -> Iterator[bytes]:
        """Yield the upload that contains the entries."""
        return encode_entries(self._iter_contents())

    def build_uploaded_tool(self, upload: Upload) -> Apply:
        """Build the tool that names `upload`, which has the bytes of `iter_upload`."""
        paths = _compute_covering_paths({decode_path(entry.path) for entry in self._entries})
        return Apply(upload=upload, paths=paths, cleaned=self._is_cleaned)

    def _iter_contents(self) -> Iterator[tuple[ApplyEntry, Iterator[bytes]]]:
        reader = PieceReader(map(_validate_piece, self._read_contents()))
        for entry in self._entries:
            yield entry, _iter_content(reader, entry)
        if not reader.is_at_end():
            raise _build_content_error("yielded more bytes than the sum of each `size`")


def validate_entries(updates: Iterable[EntryUpdate]) -> None:
    """Raise `RejectedError` if `updates` violate the path policy or exceed a limit."""
    EntryValidator(is_uploaded=True).validate_all(_convert_updates(list(updates)))


@validate_command_arguments
def _convert_updates(updates: list[EntryUpdate]) -> list[ApplyEntry]:
    return list(map(_convert_update, updates))


def _convert_update(update: EntryUpdate) -> ApplyEntry:
    fields: dict[str, object] = {
        "path": encode_path(update.path),
        "delete": update.new is None or None,
    }
    try:
        fields["expect"] = "absent" if update.old is None else "{:o}:{}".format(*update.old)
        if update.new is not None:
            mode, fields["id"] = update.new
            fields["mode"] = f"{mode:o}"
            if update.needs_content:
                fields["size"] = update.size
            elif update.source_path is not None and fields["mode"] != SUBMODULE_MODE:
                fields["source"] = encode_path(update.source_path)
        return msgspec.convert(fields, ApplyEntry)
    except ValueError, TypeError, IndexError, msgspec.ValidationError:
        raise RejectedError(
            "malformed",
            f"The update of {quote_truncated(update.path)} is invalid. `old` and `new` must each"
            " be None, or a mode (0o100644, 0o100755, 0o120000 or 0o160000) and 40 lowercase hex"
            " digits. `size` must not be negative.",
        ) from None


def _inline_content(entry: ApplyEntry, pieces: Iterable[bytes]) -> ApplyEntry:
    if entry.size is None:
        return entry
    content = b"".join(pieces)
    with suppress(UnicodeDecodeError):
        return replace(entry, size=None, text=content.decode())
    return replace(entry, size=None, base64=content)


def _compute_covering_paths(paths: set[str]) -> tuple[str, ...]:
    """Cut `paths` at the greatest depth that leaves at most `MAX_FILES`. None may be left."""
    depth = max(path.count("/") for path in paths)
    while len(paths) > MAX_FILES:
        if not depth:
            return ()
        paths = {"/".join(path.split("/", depth)[:depth]) for path in paths}
        depth -= 1
    return tuple(sorted(canonicalize_path(encode_path(path)) for path in paths))


def _iter_content(reader: PieceReader, entry: ApplyEntry) -> Iterator[bytes]:
    try:
        yield from reader.iter_bytes(entry.size or 0)
    except EOFError:
        raise _build_content_error(
            f"ended before the {entry.size} bytes of {quote_truncated(entry.path)}"
        ) from None


def _validate_piece(piece: object) -> bytes:
    if not isinstance(piece, bytes | bytearray | memoryview):
        raise _build_content_error(f"yielded {type(piece).__name__}, expected bytes")
    return bytes(piece)


def _build_content_error(reason: str) -> ArgumentError:
    return ArgumentError(
        f"`read_contents` {reason}. Yield exactly the bytes of each update.",
        parameter="read_contents",
    )
