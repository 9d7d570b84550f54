"""Access to the ledger's database, which most admin functions take as their first argument."""

from contextlib import closing

from settleq.ledger.backends.base import Database
from settleq.ledger.backends.factory import connect_database
from settleq.protocol.values import TimestampMicros
from settleq.settings import Settings


def open_database(settings: Settings) -> closing[Database]:
    """Return a context manager for the database of `settings`. It connects on first use.

    Raises `SetupError` if the URL or the artifact keys are malformed.
    """
    return closing(connect_database(settings.database_url, settings.load_artifact_keys()))


def fetch_database_time(database: Database) -> TimestampMicros:
    """Return the current time by the clock of `database`, which timestamps every stored row."""
    with database.begin_read() as (_, clock):
        return clock()


def subtract_seconds(timestamp: TimestampMicros, seconds: float) -> TimestampMicros:
    """Return the time that is `seconds` before `timestamp`."""
    return TimestampMicros(timestamp - int(seconds * 1_000_000))
