"""The two blocking retry loops: until a condition holds, and until a call stops raising."""

import math
import time
from collections.abc import Callable

from settleq.internal.deadline import Deadline


def poll_until(
    condition: Callable[[], object], *, interval: float, timeout: float = math.inf
) -> bool:
    """Call `condition` every `interval` seconds until it is true, and return whether it was.

    `condition` is called at least once, and no more after `timeout` seconds.
    """
    deadline = Deadline(timeout)
    while not condition():
        if deadline.is_expired:
            return False
        time.sleep(interval)
    return True


def retry_call[T, E: Exception](
    function: Callable[[], T],
    error_type: type[E],
    *,
    on_error: Callable[[E], object],
    interval: float = 0,
) -> T:
    """Call `function` until it returns, sleeping `interval` seconds after each `error_type`.

    `on_error` receives each such error before the sleep, and stops the retries by raising.
    """
    while True:
        try:
            return function()
        except error_type as error:
            on_error(error)
        time.sleep(interval)
