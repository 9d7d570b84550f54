"""Keeping a file's line endings, BOM and encoding when its text changes."""

import re
from collections import defaultdict, deque
from typing import NamedTuple

from settleq.protocol.errors import WorkspaceError
from settleq.protocol.file_text import UNDECODABLE_BYTE, decode_file, escape_undecodable
from settleq.protocol.text import quote_truncated

_LINE_ENDING = re.compile(r"\r?\n")


class LineEndings(NamedTuple):
    """The number of line endings of each kind in a text."""

    crlf_count: int
    lf_count: int

    @classmethod
    def from_text(cls, text: str) -> LineEndings:
        crlf_count = text.count("\r\n") if "\r" in text else 0
        return cls(crlf_count, text.count("\n") - crlf_count)

    @property
    def is_mixed(self) -> bool:
        return bool(self.crlf_count and self.lf_count)

    @property
    def dominant(self) -> str:
        return "\r\n" if self.crlf_count > self.lf_count else "\n"


def convert_line_endings(text: str, line_ending: str) -> str:
    """Replace each LF and CRLF in `text` with `line_ending`."""
    return text.replace("\r\n", "\n").replace("\n", line_ending)


def list_line_endings(text: str) -> list[str]:
    """Return each line ending of `text`, in order."""
    return _LINE_ENDING.findall(text)


def find_ambiguous_escape(text: str, file_text: str) -> str | None:
    r"""Return an escape in `text`, such as `\xe9`, that displays a byte of `file_text`, if any."""
    escapes = map(escape_undecodable, sorted(set(UNDECODABLE_BYTE.findall(file_text))))
    return next((escape for escape in escapes if escape in text), None)


def encode_like(path: str, text: str, old_content: bytes) -> bytes:
    """Encode `text`, which replaces `old_content` at `path`, with that content's conventions.

    Text with only CRLF endings is explicit, and keeps them. Raises `WorkspaceError` (`not_text`) if
    `text` would turn the undecodable bytes of `old_content` into the escapes that displayed them.
    """
    old_file = decode_file(old_content)
    if old_file is None:
        return text.encode()
    if escape := find_ambiguous_escape(text, old_file.text):
        raise WorkspaceError(
            "not_text",
            f"{quote_truncated(path)} is not UTF-8, and writing `content` would replace its byte"
            f" {escape} with those four characters. Edit the file, which keeps its other bytes, or"
            " write each such byte as the character that it stands for.",
        )
    if old_file.bom:
        text = text.removeprefix("\ufeff")
    if LineEndings.from_text(text).lf_count:
        text = _copy_line_endings(text, old_file.text)
    return old_file.encode(text)


def _copy_line_endings(text: str, old_text: str) -> str:
    """Give each line of `text` the ending that it has in `old_text`, or else the dominant one."""
    old_endings = LineEndings.from_text(old_text)
    if not old_endings.is_mixed:
        return convert_line_endings(text, old_endings.dominant)
    endings_by_line: defaultdict[str, deque[str]] = defaultdict(deque)
    for line, ending in zip(
        _LINE_ENDING.split(old_text), list_line_endings(old_text), strict=False
    ):
        endings_by_line[line].append(ending)
    *lines, last_line = _LINE_ENDING.split(text)
    return (
        "".join(
            line
            + (endings.popleft() if (endings := endings_by_line[line]) else old_endings.dominant)
            for line in lines
        )
        + last_line
    )
