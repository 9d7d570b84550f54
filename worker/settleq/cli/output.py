"""Printing. All producer text passes through here, so it never sends a terminal control codes."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

import msgspec
lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from settleq.protocol.text import CONTROL_CHARACTER

_encode_json = msgspec.json.Encoder().encode


def escape_control_characters(text: str) -> str:
    """Replace the control characters in `text` with JSON escapes, so that JSON stays equivalent."""
    return CONTROL_CHARACTER.sub(lambda match: json.dumps(match[0])[1:-1], text)


def print_line(text: str) -> None:
    """Print `text` on standard output as one line."""
    print(escape_control_characters(text))


def print_json(value: object) -> None:
    """Print `value` on standard output as one line of JSON."""
    print_line(_encode_json(value).decode())


def print_notice(text: str) -> None:
    """Print `text` on standard error, apart from the output that a program may be parsing."""
    print(escape_control_characters(text), file=sys.stderr)


def print_error(text: str) -> None:
    """Print `text` on standard error, after the program's name."""
    print_notice(f"settleq: {text}")


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, which is made plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_timestamp(timestamp: datetime) -> str:
    """Return the UTC `timestamp` in RFC 3339, to the second."""
    return f"{timestamp:%Y-%m-%dT%H:%M:%SZ}"


@contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Draw a progress bar up to `total`, and yield a function that advances it by a count.

    The bar is drawn only if standard error is a terminal.
    """
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Progress(
        description,
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        task_id = progress.add_task(description, total=total)
        yield lambda count: progress.advance(task_id, count)
