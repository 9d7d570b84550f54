"""Fitting lines and notes into one reply of at most `MAX_OUTPUT_BYTES`."""

from collections.abc import Iterable

from settleq.mcp.tool import MAX_OUTPUT_BYTES

_MAX_NOTES_BYTES = 1000
"""The space that a page leaves for its own notes, none of which quotes a path or content."""
MAX_PAGE_BYTES = MAX_OUTPUT_BYTES - _MAX_NOTES_BYTES


def take_fitting_lines(lines: Iterable[str], max_bytes: int = MAX_PAGE_BYTES) -> list[str]:
    """Return the leading `lines` whose UTF-8 size, with newlines, is at most `max_bytes`."""
    fitting_lines = []
    for line in lines:
        max_bytes -= len(line.encode()) + 1
        if max_bytes < 0:
            break
        fitting_lines.append(line)
    return fitting_lines


def format_page(lines: Iterable[str], notes: Iterable[str]) -> str:
    """Return `lines`, and then each of `notes` in brackets on a line of its own."""
    return "".join(f"{line}\n" for line in lines) + "\n".join(f"[{note}]" for note in notes)
