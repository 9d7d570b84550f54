"""Logging a persistent problem once, however often a retry loop meets it."""

import logging

log = logging.getLogger(__name__)


class WarningLogger:
    """A logger that drops consecutive duplicates."""

    def __init__(self) -> None:
        self._last_message: str | None = None

    def log_once(self, message: str | None) -> None:
        """Log `message` as a warning, unless it repeats the last one.

        None means that the problem is gone, so its next occurrence is logged again.
        """
        if message and message != self._last_message:
            log.warning("%s", message)
        self._last_message = message
