"""A page of a file as numbered lines."""

from collections.abc import Iterator
from typing import NamedTuple

from settleq.mcp.pages import MAX_PAGE_BYTES, take_fitting_lines
from settleq.protocol.reads import MAX_FILE_BYTES, FileSlice


class FilePage(NamedTuple):
    """The numbered `lines` that show the start of `file`, up to the index `end_offset`."""

    file: FileSlice
    lines: list[str]
    end_offset: int
    ends_inside_line: bool = False

    @classmethod
    def from_slice(cls, file: FileSlice, max_lines: int) -> FilePage:
        """Show up to `max_lines` entire lines of `file`, or part of one that is too long.

        A slice is longer than a page, so a line that the slice's end cuts short never fits.
        """
        if file.kind != "text" or not file.text:
            return cls(file, [], file.total_length)
        texts = file.text.removesuffix("\n").split("\n")[:max_lines]
        numbered = (_number_line(*item) for item in enumerate(texts, file.start_line))
        if lines := take_fitting_lines(numbered):
            length = sum(len(text) + 1 for text in texts[: len(lines)])
            return cls(file, lines, min(file.offset + length, file.total_length))
        max_bytes = MAX_PAGE_BYTES - len(_number_line(file.start_line, "\n"))
        part = texts[0].encode()[:max_bytes].decode(errors="ignore")
        lines = [_number_line(file.start_line, part)]
        return cls(file, lines, file.offset + len(part), ends_inside_line=True)

    @property
    def is_last(self) -> bool:
        return self.end_offset == self.file.total_length

    def iter_content_notes(self) -> Iterator[str]:
        """Yield what a reader needs to know about the content, besides `lines`."""
        file = self.file
        if file.kind == "binary":
            yield f"This is a binary file of {file.size} bytes, so it is not shown."
        elif file.kind == "too_large":
            yield (
                f"This file is {file.size} bytes, over the limit of {MAX_FILE_BYTES}, so it cannot"
                " be shown, searched or edited. It can be renamed, replaced or deleted."
            )
        elif file.kind == "symlink":
            yield (
                f"This is a symlink to: {file.text[:4096]}\nIt is not followed. To see the target,"
                " read that path, which is relative to the symlink's directory."
            )
        elif not file.total_length:
            yield "The file is empty."
        if file.has_crlf and self.is_last:
            yield (
                "The file has CRLF line endings, which changes keep. To convert them, use `edit`"
                " with `replace_all`, from CRLF to LF."
            )
        if file.bom_encoding and self.is_last:
            yield f"The file is {file.bom_encoding} with a byte order mark, which changes keep."
        if file.has_escapes:
            yield (
                r"Bytes that are not UTF-8 are shown as \xNN escapes. To keep them, use `edit` on"
                " the text around them, and not `write`."
            )
        if self.lines and not self.is_last:
            last_line = file.start_line + len(self.lines) - 1
            yield f"Shown: lines {file.start_line} to {last_line} of {file.line_count}."
        if self.ends_inside_line:
            yield f"Line {file.start_line} is too long for one reply, and continues in the next."
        if self.lines and self.is_last and not file.text.endswith("\n"):
            yield "The file has no final newline."


def _number_line(number: int, text: str) -> str:
    return f"{number:>6}\t{text}"
