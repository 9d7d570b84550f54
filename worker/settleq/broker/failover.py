"""Abandonment of the connections to a Redis primary that has been demoted to a replica.

After a failover the URL leads to the new primary, but an open connection stays on the old one.
Only a write reveals that, and a subscriber never writes. So one connection's error makes every
connection of this process to the same address stale, and each reconnects at its next use.
"""

from collections import Counter
from functools import cache
from typing import Any

import redis

_DEMOTION_CODES = frozenset({"READONLY", "MASTERDOWN", "UNBLOCKED"})

_demotion_counts: Counter[tuple[object, ...]] = Counter()
"""The number of demotion errors that this process has received, by server address."""


class DemotionDetector:
    """The demotions seen at the address in `connection_options` since a connection was opened."""

    def __init__(self, connection_options: dict[str, Any]) -> None:
        self._address = tuple(map(connection_options.get, ("host", "port", "path")))
        self.reset()

    def reset(self) -> None:
        """Forget the demotions so far, because the connection is being opened again."""
        self._initial_count = _demotion_counts[self._address]

    def validate_connection(self) -> None:
        """Raise `redis.ConnectionError` if the connection predates a demotion."""
        if _demotion_counts[self._address] != self._initial_count:
            raise redis.ConnectionError("the server was demoted to a replica")

    def raise_if_demoted(self, error: redis.ResponseError) -> None:
        """Record a demotion and raise `redis.ConnectionError`, if `error` reports one."""
        # Before Redis 7, a script's error has the code ERR, and quotes the original.
        if error.status_code in _DEMOTION_CODES or "-READONLY " in str(error):
            _demotion_counts[self._address] += 1
            raise redis.ConnectionError("the server is a replica, not the primary") from None


@cache
def add_demotion_detection(connection_class: type[Any]) -> type[Any]:
    """Subclass the blocking `connection_class`, so that a demotion looks like a disconnection."""

    class Connection(connection_class):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            self._detector = DemotionDetector(options)

        def _connect(self) -> Any:
            self._detector.reset()
            return super()._connect()

        def can_read(self, timeout: float = 0) -> Any:
            """Pools call this before they reuse a connection, and subscribers before they read."""
            if self.is_connected:
                self._detector.validate_connection()
            return super().can_read(timeout)

        def read_response(self, *arguments: Any, **options: Any) -> Any:
            try:
                return super().read_response(*arguments, **options)
            except redis.ResponseError as error:
                self._detector.raise_if_demoted(error)
                raise

    return Connection
