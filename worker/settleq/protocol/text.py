"""Safe handling of untrusted text in terminals, logs and commit messages."""

import re
from collections.abc import Sequence

_MAX_PATH_LENGTH = 200
CONTROL_CHARACTER = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""C0 and C1 controls, bidirectional controls, line and paragraph separators, and surrogates."""


def quote_truncated(text: str, limit: int = 60) -> str:
    """Quote at most `limit` characters of `text` on one line, with control characters escaped.

    Escapes lengthen the text, so the quoted form is also truncated, at twice `limit`.
    """
    quoted = repr(text[:limit])
    return quoted if len(text) <= limit and len(quoted) <= 2 * limit else f"{quoted[: 2 * limit]}…"


def quote_paths(paths: Sequence[str], max_count: int) -> str:
    """Quote the first `max_count` of `paths` for a message, and count the others."""
    names = ", ".join(quote_truncated(path, _MAX_PATH_LENGTH) for path in paths[:max_count])
    omitted_count = len(paths) - max_count
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names
