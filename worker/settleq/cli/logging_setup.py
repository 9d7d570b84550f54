"""Logging for long-running commands: plain text on a terminal, and JSON Lines elsewhere."""

import logging
import sys
from datetime import UTC, datetime
from typing import override

import msgspec

from settleq.cli.output import escape_control_characters


class _JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": escape_control_characters(record.getMessage()),
            "pid": record.process,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            # A lone surrogate cannot be encoded as JSON.
            traceback = self.formatException(record.exc_info)
            entry["exception"] = traceback.encode(errors="replace").decode()
        return escape_control_characters(msgspec.json.encode(entry).decode())


class _TextFormatter(logging.Formatter):
    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().formatMessage(record))


def configure_logging(*, human_readable: bool = False) -> None:
    """Log to standard error: as text if `human_readable` or on a terminal, or else as JSON."""
    handler = logging.StreamHandler()
    if human_readable or sys.stderr.isatty():
        handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    else:
        handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("alembic").setLevel(logging.WARNING)
