"""Parts of a file's display text, so that paging never transfers or decodes a file twice."""

from functools import lru_cache
from typing import NamedTuple

import pygit2
from msgspec.structs import replace
from pygit2.enums import FileMode

from settleq.protocol.file_text import decode_file, escape_undecodable
from settleq.protocol.reads import MAX_FILE_BYTES, MAX_SLICE_LENGTH, FileSlice, ReadSlice
from settleq.protocol.values import Head

_CACHED_FILE_COUNT = 4


class _DisplayText(NamedTuple):
    text: str
    line_count: int
    has_escapes: bool
    has_crlf: bool
    bom_encoding: str | None

    def find_line_start(self, line_number: int) -> int:
        """Return the index at which a line starts, or the text's length if it has fewer lines."""
        if line_number == 1:
            return 0
        if line_number > self.line_count:
            return len(self.text)
        return len(self.text) - len(self.text.split("\n", line_number - 1)[-1])


class FileSlicer:
    """Reads slices of the blobs in the repository `git`, and caches the latest few decoded."""

    def __init__(self, git: pygit2.Repository) -> None:
        self._git = git
        self._get_display_text = lru_cache(_CACHED_FILE_COUNT)(self._load_display_text)

    def read_slice(self, head: Head, entry: pygit2.Object, request: ReadSlice) -> FileSlice:
        """Execute `request`, whose path is the file or symlink `entry` at `head`."""
        size = self._git.odb.read_header(entry.id)[1]
        file = FileSlice(head, request.path, str(entry.id), size, "too_large")
        if size > MAX_FILE_BYTES:
            return file
        display = self._get_display_text(entry.id)
        if display is None:
            return replace(file, kind="binary")
        text = display.text
        offset = min(display.find_line_start(request.start_line) + request.offset, len(text))
        return replace(
            file,
            kind="symlink" if entry.filemode == FileMode.LINK else "text",
            text=text[offset : offset + MAX_SLICE_LENGTH],
            offset=offset,
            total_length=len(text),
            start_line=text.count("\n", 0, offset) + 1,
            line_count=display.line_count,
            has_escapes=display.has_escapes,
            has_crlf=display.has_crlf,
            bom_encoding=display.bom_encoding,
        )

    def _load_display_text(self, blob_id: pygit2.Oid) -> _DisplayText | None:
        content = decode_file(self._git[blob_id].read_raw())
        if content is None:
            return None
        escaped_text = escape_undecodable(content.text)
        text = escaped_text.replace("\r\n", "\n")
        line_count = text.count("\n") + (0 if text[-1:] in ("", "\n") else 1)
        return _DisplayText(
            text,
            line_count,
            has_escapes=len(escaped_text) > len(content.text),
            has_crlf=len(text) < len(escaped_text),
            bom_encoding=content.encoding if content.bom else None,
        )
