"""Reading the files that a command names. The source `-` is standard input."""

import sys
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from settleq.protocol.errors import ArgumentError, RejectedError
lazy from settleq.client.files import PatchFields
lazy from settleq.protocol import strict_json
lazy from settleq.protocol.commands import MAX_COMMAND_BYTES
lazy from settleq.protocol.decoding import format_msgspec_error
lazy from settleq.protocol.entries import MAX_BLOB_BYTES, MAX_CHANGED_FILES
lazy from settleq.protocol.paths import normalize_path
lazy from settleq.protocol.tools import MAX_FILES, Edit, File, MultiEdit

_MAX_JSON_DEPTH = 3
_MAX_VALUES_PER_ITEM = 6
_MAX_PATCH_BYTES = 40 * 1024 * 1024
"""A bound on memory: strict parsing makes several copies."""


def get_source_name(source: str) -> str:
    """Return the name of `source` for use in a message."""
    return "standard input" if source == "-" else source


@contextmanager
def open_source(source: str) -> Iterator[BinaryIO]:
    """Open `source` in binary mode. An `OSError` while it is open becomes an `ArgumentError`."""
    try:
        with open(sys.stdin.fileno() if source == "-" else source, "rb") as file:  # noqa: PTH123
            yield file
    except OSError as error:
        raise ArgumentError(
            f"Cannot read {get_source_name(source)}: {error.strerror}. Check the path."
        ) from None


def read_bytes(source: str, max_bytes: int, remedy: str) -> bytes:
    """Return the exact bytes of `source`.

    Raises `ArgumentError` if it is unreadable, or with `remedy` if it is over `max_bytes`.
    """
    with open_source(source) as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ArgumentError(
            f"{get_source_name(source)} is over the limit of {max_bytes} bytes. {remedy}"
        )
    return data


def read_content(source: str) -> bytes:
    """Return the content of one file. Raises `ArgumentError` if it is unreadable or too large."""
    return read_bytes(source, MAX_BLOB_BYTES, "Split it, or commit it with Git.")


def read_patch(source: str) -> list[File]:
    """Return the files of the patch in `source`: a JSON array, or an object with `files`.

    Raises `ArgumentError` if it is unreadable or not a valid patch.
    """
    data = read_bytes(source, _MAX_PATCH_BYTES, "Split it, or submit the files from a checkout.")
    example = '[{"path": "a.txt", "content": "text"}]'
    patch = _decode_list(source, data, PatchFields, 2 * MAX_CHANGED_FILES, "a patch", example)
    return [
        replace(fields.build_file(), path=normalize_path(fields.path)) for fields in patch.files
    ]


def read_edits(source: str) -> list[Edit]:
    """Return the edits in `source`: a JSON array, or an object with `edits`.

    Raises `ArgumentError` if it is unreadable or not a valid list of edits.
    """
    example = '[{"path": "a.txt", "old_string": "old", "new_string": "new"}]'
    data = read_bytes(source, MAX_COMMAND_BYTES, "Split it.")
    multi_edit = _decode_list(source, data, MultiEdit, MAX_FILES, "a list of edits", example)
    return [replace(edit, path=normalize_path(edit.path)) for edit in multi_edit.edits]


def _decode_list[T: (PatchFields, MultiEdit)](
    source: str, data: bytes, list_type: type[T], max_count: int, description: str, example: str
) -> T:
    """Decode the `data` of `source` as `list_type`, or as the array that is its only field."""
    (field_name,) = list_type.__struct_fields__
    data = data.removeprefix(BOM_UTF8)
    try:
        size = strict_json.measure_json(data, _MAX_JSON_DEPTH, _MAX_VALUES_PER_ITEM * max_count)
        if size is not None:
            document = strict_json.parse_json(data, size)
            fields = document if isinstance(document, dict) else {field_name: document}
            return msgspec.convert(fields, list_type)
        reason = f"It nests too deeply, or has over {max_count} {field_name}"
    except RejectedError as error:
        reason = f"It {strict_json.get_error_reason(error)}"
    except msgspec.ValidationError as error:
        reason = format_msgspec_error(error)
    raise ArgumentError(
        f"Cannot use {get_source_name(source)} as {description}. {reason}. Write it as {example}."
    )
