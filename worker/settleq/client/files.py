"""The files of `write` and `patch`, as entries for when a text command cannot carry them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from settleq.client.entries import EntryBatch
from settleq.client.type_validation import validate_fields
from settleq.protocol.commands import MAX_COMMAND_BYTES
from settleq.protocol.errors import RejectedError
from settleq.protocol.path_quoting import encode_path_argument
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import (
    MAX_FILES,
    SUBMODULE_MODE,
    SYMLINK_MODE,
    ApplyEntry,
    Expectation,
    File,
    Submodule,
    Symlink,
)
from settleq.protocol.values import EXPECTATION_FORMAT, OBJECT_ID_FORMAT, StrictStruct


class FileFields(StrictStruct, frozen=True):
    """A `File` as JSON, which has one field for each kind of content."""

    path: str
    content: str | UnsetType | None = UNSET
    base64: bytes | None = None
    symlink: str | None = None
    submodule: Annotated[str, OBJECT_ID_FORMAT] | None = None
    executable: bool | None = None
    expect: Expectation | None = None

    def __post_init__(self) -> None:
        other_contents = self.base64, self.symlink, self.submodule
        if (self.content is not UNSET) + sum(item is not None for item in other_contents) != 1:
            raise ValueError(
                "Expected exactly one of `content`, `base64`, `symlink` and `submodule`"
            )

    def build_file(self) -> File:
        """Build the equivalent `File`."""
        file = File(self.path, self.base64, self.executable, self.expect)
        if self.symlink is not None:
            return replace(file, content=Symlink(self.symlink))
        if self.submodule is not None:
            return replace(file, content=Submodule(self.submodule))
        return file if self.content is UNSET else replace(file, content=self.content)


class PatchFields(StrictStruct, frozen=True):
    """The files of one `patch` as JSON."""

    files: Annotated[tuple[FileFields, ...], msgspec.Meta(min_length=1)]


class _FileTypes(msgspec.Struct):
    """The types of the fields of a `File` in a call, of which the wire has only some."""

    path: str
    content: str | bytes | Symlink | Submodule | None
    executable: bool | None
    expect: str | None


def convert_files(items: Iterable[object]) -> list[File]:
    """Validate `items`, each a `File` or a mapping, and return them with paths in JSON form.

    Raises `RejectedError` with the code `malformed`.
    """
    files = []
    for index, item in enumerate(items):
        file = item if isinstance(item, File) else _convert_mapping(item)
        validate_fields(_FileTypes(*msgspec.structs.astuple(file)), prefix=f"files[{index}].")
        files.append(replace(file, path=encode_path_argument(file.path)))
    return files


def may_fit_text_command(files: Sequence[File]) -> bool:
    """Return whether `files` are all text or deletions, and are not certain to exceed a command."""
    texts = [file.content or "" for file in files if isinstance(file.content, str | None)]
    return len(files) == len(texts) <= MAX_FILES and sum(map(len, texts)) <= MAX_COMMAND_BYTES


def build_file_batch(files: Sequence[File]) -> EntryBatch:
    """Build the entries of `files`. It raises like `EntryBatch`."""

    def iter_contents() -> Iterator[bytes]:
        return (content for file in files if (content := _encode_content(file)))

    return EntryBatch(list(map(_build_entry, files)), iter_contents)


def _convert_mapping(item: object) -> File:
    try:
        if isinstance(item, Mapping) and isinstance(content := item.get("content"), bytes):
            file = msgspec.convert({**item, "content": ""}, FileFields).build_file()
            return replace(file, content=content)
        return msgspec.convert(item, FileFields).build_file()
    except msgspec.ValidationError as error:
        raise RejectedError(
            "malformed", f"An item of `files` is invalid: {error}. Correct it."
        ) from None


def _build_entry(file: File) -> ApplyEntry:
    content = file.content
    if file.expect is not None:
        _validate_format(file, "expect", file.expect, EXPECTATION_FORMAT)
    if file.executable and isinstance(content, Symlink | Submodule):
        raise _build_malformed_error(file, "sets `executable`, which only a regular file can be")
    entry = ApplyEntry(file.path, file.expect, delete=content is None or None, mode=file.mode)
    if isinstance(content, Submodule):
        _validate_format(file, "commit", content.commit, OBJECT_ID_FORMAT)
        return replace(entry, mode=SUBMODULE_MODE, id=content.commit)
    if isinstance(content, Symlink):
        entry = replace(entry, mode=SYMLINK_MODE)
    return entry if content is None else replace(entry, size=len(_encode_content(file)))


def _encode_content(file: File) -> bytes:
    try:
        match file.content:
            case bytes(content):
                return content
            case str(text):
                return text.encode()
            case Symlink(target):
                return target.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise _build_malformed_error(file, "has `content` that is not valid Unicode") from None
    return b""


def _validate_format(file: File, field_name: str, value: str, constraint: msgspec.Meta) -> None:
    if not re.match(str(constraint.pattern), value):
        raise _build_malformed_error(file, f"needs as its `{field_name}` {constraint.description}")


def _build_malformed_error(file: File, reason: str) -> RejectedError:
    return RejectedError(
        "malformed", f"The file {quote_truncated(file.path)} {reason}. Correct it."
    )
