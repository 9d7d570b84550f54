"""Regular expression search in the files of a tree."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import pygit2
import re2
lazy import regex

from settleq.protocol.errors import WorkspaceError
from settleq.protocol.file_text import UNDECODABLE_BYTE, decode_file, escape_undecodable
from settleq.protocol.reads import (
    MAX_FILE_BYTES,
    Entry,
    Grep,
    Match,
    Matches,
    SkippedFile,
    SkipReason,
)
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import Head

MAX_MATCH_COUNT = 500
MAX_MATCHING_FILE_COUNT = 5000
_MAX_RESPONSE_LINE_COUNT = 10_000
"""The limit on matching lines and lines of context together."""
_MAX_REPORTED_SKIP_COUNT = 100
_MAX_LINE_LENGTH = 400
_MATCH_MARGIN = 100
_CARRIAGE_RETURN_PATTERN = re.compile(r"(?<!\\)(?:\\\\)*(?:\\r|\\x0[dD]|\\x\{0*[dD]\}|\r)")
_WORD_ESCAPE_PATTERN = re.compile(r"(?<!\\)(?:\\\\)*\\[bBwW]")
_UNDECODABLE_BYTES = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}
r"""RE2 matches only valid UTF-8, so it is given the code point that `\xNN` means in a pattern."""

type _Re2Pattern = Any
"""A compiled pattern. `re2` has no type annotations."""


class _Span(NamedTuple):
    """The first match in a line, as indexes of characters."""

    line_index: int
    start: int
    end: int


class GrepSearch:
    """One run of `request` at `head`. Another thread can take its partial result at any time.

    The constructor raises `WorkspaceError` (`bad_pattern`) if the pattern is not valid RE2 syntax.
    """

    def __init__(self, git: pygit2.Repository, head: Head, request: Grep) -> None:
        self._git = git
        self._head = head
        self._request = request
        self._pattern = _compile_pattern(request)
        self._unicode_pattern = _compile_unicode_pattern(request)
        self._keeps_crlf = bool(_CARRIAGE_RETURN_PATTERN.search(request.pattern))
        self._context = 0 if request.files_only else request.context
        self._max_match_count = min(
            MAX_MATCHING_FILE_COUNT if request.files_only else MAX_MATCH_COUNT,
            _MAX_RESPONSE_LINE_COUNT // (2 * self._context + 1),
        )
        self._matches: list[Match] = []
        self._skipped: list[SkippedFile] = []
        self._searched_count = 0
        self._current_path: str | None = None

    def search_entries(self, entries: Iterable[Entry]) -> Matches:
        """Search `entries`, which are not directories, until their end or the limit on matches."""
        for entry in entries:
            self._current_path = entry.path
            for match in self._iter_matches(entry):
                if len(self._matches) == self._max_match_count:
                    return self.build_result("matches")
                self._matches.append(match)
                if self._request.files_only:
                    break
        return self.build_result(None)

    def build_result(self, limit: Literal["matches", "timeout"] | None) -> Matches:
        """Return what has been found so far, by a search that stops at `limit`."""
        reasons = get_args(SkipReason)
        skipped = sorted(self._skipped, key=lambda file: reasons.index(file.reason))
        return Matches(
            self._head,
            tuple(self._matches),
            truncated=limit is not None,
            limit=limit,
            stopped_at=self._current_path if limit else None,
            searched_count=self._searched_count,
            skipped_count=len(skipped),
            skipped=tuple(skipped[:_MAX_REPORTED_SKIP_COUNT]),
        )

    def _iter_matches(self, entry: Entry) -> Iterator[Match]:
        text = self._load_text(entry)
        if text is None:
            return
        self._searched_count += 1
        if "\r" in text and not self._keeps_crlf:
            text = text.replace("\r\n", "\n")
        lines: list[str] = []
        if self._unicode_pattern and not text.isascii():
            spans = _iter_unicode_spans(self._unicode_pattern, text)
        else:
            spans = _iter_spans(self._pattern, _encode_for_re2(text))
        for span in spans:
            lines = lines or text.removesuffix("\n").split("\n")
            yield _build_match(entry.path, lines, span, self._context)

    def _load_text(self, entry: Entry) -> str | None:
        """Return the text of `entry`, or record why it is skipped and return None."""
        reason: SkipReason
        if entry.kind == "symlink" or entry.kind == "submodule":
            reason = entry.kind
        elif self._git.odb.read_header(entry.id)[1] > MAX_FILE_BYTES:
            reason = "too_large"
        elif content := decode_file(self._git[entry.id].read_raw()):
            return content.text
        else:
            reason = "binary"
        self._skipped.append(SkippedFile(entry.path, reason))
        return None


def _compile_pattern(request: Grep) -> _Re2Pattern:
    options = re2.Options()
    options.case_sensitive = not request.ignore_case
    options.never_nl = True
    options.never_capture = True  # Finding the groups of a match is much slower.
    options.log_errors = False
    try:
        return re2.compile(b"(?m)" + request.pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").partition(":")[0]
        raise WorkspaceError(
            "bad_pattern",
            f"`pattern` {quote_truncated(request.pattern)} is not valid RE2 syntax: {reason}."
            " Escape metacharacters such as ( and [ with a backslash, and use no lookaround or"
            " backreference.",
        ) from None


def _compile_unicode_pattern(request: Grep) -> regex.Pattern[str] | None:
    r"""Compile a pattern that has `\b` or `\w`, which in RE2 know only ASCII letters."""
    if not _WORD_ESCAPE_PATTERN.search(request.pattern):
        return None
    try:
        return regex.compile(request.pattern, regex.IGNORECASE if request.ignore_case else 0)
    except regex.error:  # It has syntax that only RE2 knows.
        return None


def _iter_unicode_spans(pattern: regex.Pattern[str], text: str) -> Iterator[_Span]:
    if UNDECODABLE_BYTE.search(text):
        text = text.translate(_UNDECODABLE_BYTES)
    for line_index, line in enumerate(text.removesuffix("\n").split("\n")):
        # `concurrent` releases the GIL, so that the search can still end at its timeout.
        if match := pattern.search(line, concurrent=True):
            yield _Span(line_index, *match.span())


def _encode_for_re2(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.translate(_UNDECODABLE_BYTES).encode()


def _iter_spans(pattern: _Re2Pattern, content: bytes) -> Iterator[_Span]:
    offset = line_index = 0
    while offset < len(content) and (match := pattern.search(content, offset)):
        line_start = content.rfind(b"\n", 0, match.start()) + 1
        if line_start == len(content):  # An empty match after the final newline is on no line.
            return
        line_index += content.count(b"\n", offset, line_start)
        start, end = (
            len(content[line_start:index].decode(errors="ignore")) for index in match.span()
        )
        yield _Span(line_index, start, end)
        offset = content.find(b"\n", match.start()) + 1 or len(content)
        line_index += 1


def _build_match(path: str, lines: Sequence[str], span: _Span, context: int) -> Match:
    index = span.line_index
    before, after = lines[max(index - context, 0) : index], lines[index + 1 : index + 1 + context]
    return Match(
        path,
        index + 1,
        _format_line(lines[index], span.start, span.end),
        column=span.start + 1,
        truncated=any(len(line) > _MAX_LINE_LENGTH for line in (*before, lines[index], *after)),
        before=tuple(map(_format_line, before)),
        after=tuple(map(_format_line, after)),
    )


def _format_line(line: str, match_start: int = 0, match_end: int = 0) -> str:
    """Return `line` for display. Of a long one, keep a window around the match, or its two ends."""
    if len(line) > _MAX_LINE_LENGTH:
        start = min(max(match_start - _MATCH_MARGIN, 0), len(line) - _MAX_LINE_LENGTH)
        end = min(max(match_end + _MATCH_MARGIN, start + _MAX_LINE_LENGTH), len(line))
        window = line[start:end]
        if len(window) > 2 * _MAX_LINE_LENGTH:
            window = f"{window[:_MAX_LINE_LENGTH]}…{window[-_MAX_LINE_LENGTH:]}"
        line = ("…" if start else "") + window + ("…" if end < len(line) else "")
    return escape_undecodable(line.removesuffix("\r"))
