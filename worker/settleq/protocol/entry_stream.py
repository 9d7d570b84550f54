"""The upload of an `Apply`: for each entry, one line of JSON and then its `size` raw bytes."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import msgspec

from settleq.internal.piece_reader import PieceReader
from settleq.protocol import strict_json
from settleq.protocol.canonical_json import encode_canonical
from settleq.protocol.decoding import format_msgspec_error
from settleq.protocol.entries import EntryValidator
from settleq.protocol.errors import NoEffectCode, RejectedError, WorkspaceError
from settleq.protocol.path_quoting import decode_path
from settleq.protocol.paths import is_path_covered
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import ApplyEntry

MAX_HEADER_BYTES = 64 * 1024
_MAX_HEADER_VALUES = 1024


def encode_entries(entries: Iterable[tuple[ApplyEntry, Iterable[bytes]]]) -> Iterator[bytes]:
    """Yield the upload of `entries`, each of which is paired with the pieces of its content."""
    for entry, pieces in entries:
        yield encode_canonical(entry) + b"\n"
        yield from pieces


def decode_entries(
    upload: Iterable[bytes], admitted_paths: Sequence[str]
) -> Iterator[tuple[ApplyEntry, Iterator[bytes]]]:
    """Yield each entry of `upload` with its content, which is readable until the next entry.

    Raises `WorkspaceError` if an entry is invalid or outside `admitted_paths`, or at a limit.
    """
    reader, validator = PieceReader(upload), EntryValidator(is_uploaded=True)
    covering_paths = set(map(decode_path, admitted_paths))
    number = 0
    while not reader.is_at_end():
        number += 1
        entry = _decode_header(reader.read_line(MAX_HEADER_BYTES), number)
        with _fail_without_effect():
            validator.add_entry(entry)
        if not is_path_covered(decode_path(entry.path), covering_paths):
            raise _build_malformed_error(
                number, f"has the path {quote_truncated(entry.path)}, which is outside `paths`"
            )
        content = _iter_content(reader, entry, number)
        yield entry, content
        deque(content, maxlen=0)
    with _fail_without_effect():
        validator.validate_file_count()


@contextmanager
def _fail_without_effect() -> Iterator[None]:
    """Turn a rejection into a failure, because the operation is already recorded."""
    try:
        yield
    except RejectedError as error:
        raise WorkspaceError(cast(NoEffectCode, error.code), error.message) from None


def _decode_header(line: bytes, number: int) -> ApplyEntry:
    if not line.endswith(b"\n"):
        raise _build_malformed_error(number, f"has no newline within {MAX_HEADER_BYTES} bytes")
    size = strict_json.measure_json(line, 1, _MAX_HEADER_VALUES)
    if size is None:
        raise _build_malformed_error(number, "is not one flat JSON object")
    try:
        return msgspec.convert(strict_json.parse_json(line, size), ApplyEntry)
    except RejectedError as error:
        raise _build_malformed_error(number, strict_json.get_error_reason(error)) from None
    except msgspec.ValidationError as error:
        raise _build_malformed_error(number, f"is invalid: {format_msgspec_error(error)}") from None


def _iter_content(reader: PieceReader, entry: ApplyEntry, number: int) -> Iterator[bytes]:
    try:
        yield from reader.iter_bytes(entry.size or 0)
    except EOFError:
        raise _build_malformed_error(number, f"ends before its `size` of {entry.size}") from None


def _build_malformed_error(number: int, reason: str) -> WorkspaceError:
    return WorkspaceError(
        "malformed",
        f"Entry {number} of the upload {reason}. Correct it, and use a new operation id.",
    )
