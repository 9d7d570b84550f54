"""A point in time on the monotonic clock."""

from time import monotonic


class Deadline:
    """The moment `timeout` seconds from now. A `timeout` of `math.inf` never expires."""

    __slots__ = ("_start_time", "timeout")

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._start_time = monotonic()

    @property
    def is_expired(self) -> bool:
        return monotonic() - self._start_time >= self.timeout

    @property
    def remaining_seconds(self) -> float:
        """The time until expiry, or 0 after it."""
        return max(self.timeout - self.elapsed_seconds, 0.0)

    @property
    def elapsed_seconds(self) -> float:
        """The time since this deadline was created or last reset."""
        return monotonic() - self._start_time

    def reset(self) -> None:
        """Start `timeout` again from now."""
        self._start_time = monotonic()
