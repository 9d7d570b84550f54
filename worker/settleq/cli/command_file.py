"""Reading commands from a file: JSON Lines, pretty-printed objects, or an array of commands.

The text of each command is passed on unchanged, so that the worker's strict decoder validates
exactly what was written.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TextIO

from settleq.protocol.errors import ArgumentError

_WHITESPACE = re.compile(r"[ \t\r\n]*")
_UNDECODABLE = re.compile("[\0\udc80-\udcff]")
# It only finds where a value ends, so its hooks discard what they are given.
_BOUNDARY_DECODER = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len)


class SourceCommand(NamedTuple):
    """The text of one command, and the line of the file on which it starts."""

    line_number: int
    text: str


def read_commands(file: TextIO) -> Iterator[SourceCommand]:
    """Yield the commands in `file`, in order.

    `file` must be open with `errors="surrogateescape"`, so that an invalid byte has a line number.
    Raises `ArgumentError` if it is not UTF-8, or is a multi-line document with a syntax error.
    """
    lines = _iter_validated_lines(file)
    leading_lines: list[str] = []
    non_blank_lines: list[str] = []
    for line in lines:
        leading_lines.append(line)
        if line.strip():
            non_blank_lines.append(line.strip())
        if len(non_blank_lines) == 2:
            break
    all_lines = chain(leading_lines, lines)
    if non_blank_lines and _is_document(*non_blank_lines):
        yield from _split_document("".join(all_lines))
        return
    for line_number, line in enumerate(all_lines, 1):
        if text := line.strip():
            yield SourceCommand(line_number, text)


def _iter_validated_lines(file: Iterable[str]) -> Iterator[str]:
    for line_number, line in enumerate(file, 1):
        if _UNDECODABLE.search(line):
            raise ArgumentError(f"line {line_number} is not UTF-8 text. Save the file as UTF-8.")
        # Files joined with `cat` have a byte order mark at the start of each part.
        yield line.removeprefix("\ufeff")


def _is_document(first_line: str, second_line: str = "{}") -> bool:
    """Return whether a file with these first non-blank lines is a document, not JSON Lines.

    JSON Lines has a complete object on one of the two lines, even if the other is malformed.
    """
    return first_line.startswith("[") or not any(
        line.startswith("{") and line.endswith("}") for line in (first_line, second_line)
    )


def _split_document(text: str) -> list[SourceCommand]:
    """Return the top-level values in `text`, with each array replaced by its items.

    A syntax error makes every boundary unreliable, so then no command is returned.
    """
    commands: list[SourceCommand] = []
    line_number, previous_start = 1, 0

    def skip_whitespace(offset: int) -> int:
        whitespace = _WHITESPACE.match(text, offset)
        return whitespace.end() if whitespace else offset

    def read_command(start: int) -> int:
        nonlocal line_number, previous_start
        line_number += text.count("\n", previous_start, start)
        previous_start = start
        _, end = _BOUNDARY_DECODER.raw_decode(text, start)
        commands.append(SourceCommand(line_number, text[start:end]))
        return skip_whitespace(end)

    def read_array(start: int) -> int:
        offset = skip_whitespace(start + 1)
        if not text.startswith("]", offset):
            offset = read_command(offset)
        while text.startswith(",", offset):
            offset = read_command(skip_whitespace(offset + 1))
        if not text.startswith("]", offset):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, offset)
        return skip_whitespace(offset + 1)

    try:
        offset = skip_whitespace(0)
        while offset < len(text):
            offset = read_array(offset) if text[offset] == "[" else read_command(offset)
    except json.JSONDecodeError as error:
        raise ArgumentError(
            f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}). Correct it;"
            " nothing was sent."
        ) from None
    except RecursionError:
        raise ArgumentError(
            f"line {line_number} nests too deeply. Flatten it; nothing was sent."
        ) from None
    return commands
