"""Cursors, which carry all of a paged read's state, so that the server keeps none.

A cursor's checksum covers the object id of what is being read. So a cursor does not reveal that id,
and one that was altered, or that belongs to another file, is refused.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import NamedTuple, Self

from settleq.protocol.errors import ArgumentError, NoEffectError
from settleq.protocol.text import quote_truncated

_CURSOR = re.compile(r"([1-9][0-9]{0,14})-([0-9]{1,14})-([01])-[0-9a-f]{12}")


class Cursor(NamedTuple):
    """The position of the next page: `offset` characters or entries in, at `revision`."""

    revision: int
    offset: int
    is_contiguous: bool
    """Whether earlier pages have shown everything before `offset`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text`, which `validate_checksum` must then check. Raises `ArgumentError`."""
        if not (match := _CURSOR.fullmatch(text)):
            raise _build_invalid_cursor_error(text)
        return cls(int(match[1]), int(match[2]), match[3] == "1")

    def format(self, subject: str) -> str:
        """Return this cursor as text. `subject` identifies the content, by its object id."""
        fields = f"{self.revision}-{self.offset}-{self.is_contiguous:d}"
        return f"{fields}-{sha256(f'{fields} {subject}'.encode()).hexdigest()[:12]}"

    def validate_checksum(self, text: str, subject: str) -> None:
        """Raise `ArgumentError` unless `text` is this cursor as it was formatted for `subject`."""
        if self.format(subject) != text:
            raise _build_invalid_cursor_error(text)


@contextmanager
def attribute_errors_to_cursor(text: str) -> Iterator[None]:
    """Report a failed read as an invalid cursor `text`, if any: a valid one pins what it reads."""
    try:
        yield
    except NoEffectError:
        if text:
            raise _build_invalid_cursor_error(text) from None
        raise


def _build_invalid_cursor_error(text: str) -> ArgumentError:
    return ArgumentError(
        f"`cursor` {quote_truncated(text)} does not continue this call. Pass it exactly as the last"
        " reply gave it, with the same `path`, or omit it to start again.",
        parameter="cursor",
    )
