"""Progress reporting for long-running admin functions."""

from collections.abc import Callable

type ProgressCallback = Callable[[int], None]
"""A function that is called after each batch, with the number of items in that batch."""


def ignore_progress(_progress: object) -> None:
    """Do nothing. This is the default of every `on_progress` parameter."""
