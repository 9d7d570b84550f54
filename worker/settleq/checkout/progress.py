"""How a checkout reports the progress of its slow steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

type ProgressReporter = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]
"""Takes a step's description and its total, if known. Its value advances the step by a count."""


def ignore_progress(
    description: str, total: int | None
) -> AbstractContextManager[Callable[[int], None]]:
    """The `ProgressReporter` that shows nothing."""
    return nullcontext(lambda _: None)
