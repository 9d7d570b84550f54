"""The choice of a backend for a database URL."""

import sqlalchemy

from settleq.ledger.backends.base import DEFAULT_TIMEOUTS, Database, DatabaseTimeouts
from settleq.ledger.encryption import ArtifactCipher
from settleq.protocol.errors import SetupError

# Lazy, so that a process that uses SQLite never imports psycopg.
lazy from settleq.ledger.backends.postgres import PostgresDatabase
lazy from settleq.ledger.backends.sqlite import SqliteDatabase


def connect_database(
    url: str, artifact_keys: str = "", timeouts: DatabaseTimeouts = DEFAULT_TIMEOUTS
) -> Database:
    """Return the database at `url`. No connection is opened until its first transaction.

    `artifact_keys` has the format of SETTLEQ_ARTIFACT_KEYS. Raises `SetupError` if it or `url` is
    invalid.
    """
    database = _create_backend(url, timeouts)
    database.cipher = ArtifactCipher(artifact_keys)
    return database


def _create_backend(url: str, timeouts: DatabaseTimeouts) -> Database:
    try:
        parsed_url = sqlalchemy.make_url(url)
        match parsed_url.get_backend_name():
            case "sqlite":
                return SqliteDatabase(parsed_url.set(drivername="sqlite"), timeouts)
            case "postgresql" | "postgres":
                return PostgresDatabase(parsed_url, timeouts)
    except sqlalchemy.exc.ArgumentError, ValueError:
        pass  # Their messages can contain the URL, including its password.
    raise SetupError(
        "SETTLEQ_DATABASE_URL is not a SQLite or PostgreSQL URL. Write it as sqlite:///ledger.db"
        " or postgresql://user:password@host/database."
    )
