"""Exact text replacement that tolerates only line ending differences, and keeps other bytes."""

import re
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import NamedTuple
from unicodedata import normalize

from settleq.protocol.errors import WorkspaceError
from settleq.protocol.file_text import UNDECODABLE_BYTE, decode_file
from settleq.protocol.reads import validate_file_size
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import Edit
from settleq.tools.text_conventions import (
    LineEndings,
    convert_line_endings,
    find_ambiguous_escape,
    list_line_endings,
)

_MAX_COUNTED_MATCHES = 50
_MAX_LISTED_MATCHES = 10
_MAX_NORMALIZED_LENGTH = 10_000
_CARRIAGE_RETURNS_BEFORE_LF = re.compile(r"(?<!\r)\r++(?=\n)")
_BYTE_ESCAPE = re.compile(r"\\x([89a-f][0-9a-f])")


class _Replacement(NamedTuple):
    old: str
    new: str
    replace_all: bool

    def apply(self, text: str) -> str:
        """Replace exact matches in `text`."""
        offsets = [text.find(self.old)]
        if offsets[0] < 0:
            raise _build_no_match_error(text, self.old)
        if self.replace_all:  # Check before building the result, which could exhaust memory.
            growth = text.count(self.old) * (len(self.new) - len(self.old))
            validate_file_size("The estimated size of the edited file", len(text) + growth)
            return text.replace(self.old, self.new)
        while len(offsets) <= _MAX_COUNTED_MATCHES:
            if (offset := text.find(self.old, offsets[-1] + 1)) < 0:
                break
            offsets.append(offset)
        if len(offsets) > 1:
            raise _build_ambiguous_match_error(text, offsets)
        return text.replace(self.old, self.new, 1)


def replace_text(content: bytes, edit: Edit) -> bytes:
    """Apply `edit` to `content`. Line endings that were uniform stay uniform.

    Raises `WorkspaceError`: `no_match` if `old_string` is empty or absent, `ambiguous_match` if it
    occurs more than once without `replace_all`, `too_large` if `replace_all` would exceed the
    limit, and `not_text` if the result cannot be encoded like `content`.
    """
    file = decode_file(content)
    if file is None:
        raise WorkspaceError(
            "not_text", f"{quote_truncated(edit.path)} is binary. Replace the entire file."
        )
    if not edit.old_string:
        raise WorkspaceError(
            "no_match", "`old_string` is empty. Pass the text to replace, or write the whole file."
        )
    bom = "\ufeff" if file.bom else ""  # Text that was read exactly starts with it.
    text = bom + file.text
    line_endings = LineEndings.from_text(text)
    old, new = _resolve_undecodable_bytes(text, edit)
    edited = _replace_tolerantly(text, line_endings, _Replacement(old, new, bool(edit.replace_all)))
    if not line_endings.is_mixed and "\r" in edited and LineEndings.from_text(edited).is_mixed:
        if line_endings.dominant == "\n":  # Removing one CR could leave another before the LF.
            edited = _CARRIAGE_RETURNS_BEFORE_LF.sub("", edited)
        edited = convert_line_endings(edited, line_endings.dominant)
    return file.encode(edited.removeprefix(bom))


def _resolve_undecodable_bytes(text: str, edit: Edit) -> tuple[str, str]:
    r"""Return the old and the new string of `edit`, for a `text` that may not be UTF-8.

    Such a text is displayed with escapes. So if `old_string` does not match literally, each escape
    such as `\xe9` in the two strings stands for its byte.
    """
    old, new = edit.old_string, edit.new_string
    may_differ = not new.isascii() or "\\x" in old + new
    if not may_differ or not UNDECODABLE_BYTE.search(text):
        return old, new
    if not "".join(set(new) - set(old)).isascii():
        raise WorkspaceError(
            "not_text",
            f"{quote_truncated(edit.path)} is not UTF-8, so the bytes of the non-ASCII characters"
            " in `new_string` are unknown. Use only ASCII, or replace the entire file with UTF-8.",
        )
    if _BYTE_ESCAPE.search(old) and old not in convert_line_endings(text, "\n"):
        return _unescape_bytes(old), _unescape_bytes(new)
    if (escape := find_ambiguous_escape(new, text)) and escape not in old:
        raise WorkspaceError(
            "not_text",
            f"{quote_truncated(edit.path)} is not UTF-8, so {escape} in `new_string` may mean that"
            " byte or four characters. For the byte, extend both strings over a line that has it.",
        )
    return old, new


def _unescape_bytes(text: str) -> str:
    return _BYTE_ESCAPE.sub(
        lambda match: bytes.fromhex(match[1]).decode(errors="surrogateescape"), text
    )


def _replace_tolerantly(text: str, line_endings: LineEndings, replacement: _Replacement) -> str:
    """Apply `replacement` to `text`, where an LF in its strings stands for either line ending."""
    old, new, _ = replacement
    lf_old, lf_new = convert_line_endings(old, "\n"), convert_line_endings(new, "\n")
    lf_replacement = replacement._replace(old=lf_old, new=lf_new)
    is_conversion = lf_old == lf_new and old != new
    if not line_endings.crlf_count:
        is_literal = is_conversion or not line_endings.lf_count
        return replacement._replace(new=new if is_literal else lf_new).apply(text)
    if "\r" in old and (is_conversion or line_endings.is_mixed or "\r" in lf_old):
        is_literal = is_conversion or LineEndings.from_text(old).lf_count > 0
        crlf_new = convert_line_endings(new, "\r\n")
        return replacement._replace(new=new if is_literal else crlf_new).apply(text)
    if is_conversion:
        return replacement.apply(text.replace(convert_line_endings(old, "\r\n"), old))
    lf_text = convert_line_endings(text, "\n")
    lf_edited = lf_replacement.apply(lf_text)
    if not line_endings.is_mixed:
        return lf_edited.replace("\n", "\r\n")
    endings = _iter_edited_endings(list_line_endings(text), lf_text, lf_replacement)
    return "".join(line + next(endings, "") for line in lf_edited.split("\n"))


def _iter_edited_endings(
    endings: list[str], lf_text: str, replacement: _Replacement
) -> Iterator[str]:
    """Yield the line endings after `replacement`. New lines take those of the replaced lines."""
    old_count, new_count = replacement.old.count("\n"), replacement.new.count("\n")
    index = 0
    for segment in lf_text.split(replacement.old)[:-1]:
        start = index + segment.count("\n")
        yield from endings[index:start]
        index = start + old_count
        replaced = endings[start:index] or [endings[min(start, len(endings) - 1)]]
        yield from islice(chain(replaced, repeat(replaced[-1])), new_count)
    yield from endings[index:]


def _build_no_match_error(text: str, old: str) -> WorkspaceError:
    for form in ("NFC", "NFD"):
        # Normalizing a long run of combining marks takes quadratic time.
        if len(old) <= _MAX_NORMALIZED_LENGTH and normalize(form, old) in text:
            return WorkspaceError(
                "no_match",
                f"`old_string` is in the file only in the Unicode form {form}. Use that form, or"
                " match the ASCII text beside it.",
            )
    return WorkspaceError(
        "no_match",
        "`old_string` is not in the file. Read the file again, and copy the text exactly,"
        " including whitespace.",
    )


def _build_ambiguous_match_error(text: str, offsets: list[int]) -> WorkspaceError:
    listed_offsets = offsets[:_MAX_LISTED_MATCHES]
    line_numbers = [*dict.fromkeys(str(text.count("\n", 0, start) + 1) for start in listed_offsets)]
    if len(offsets) > _MAX_LISTED_MATCHES:
        line_numbers.append("…")
    is_count_exact = len(offsets) <= _MAX_COUNTED_MATCHES
    match_count = str(len(offsets)) if is_count_exact else f"over {_MAX_COUNTED_MATCHES}"
    return WorkspaceError(
        "ambiguous_match",
        f"`old_string` has {match_count} matches at line(s) {', '.join(line_numbers)}. Include"
        " more of the surrounding text, or set `replace_all`.",
    )
