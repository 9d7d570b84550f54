"""Resolve the dead letters that repeat a replayed command in other bytes."""

from sqlalchemy import select

from settleq.ledger.backends.base import Database
from settleq.ledger.tables import dead_letters
from settleq.protocol.values import TimestampMicros


def resolve_duplicates(database: Database, since: TimestampMicros) -> None:
    """Resolve each dead letter that has the command of one that was resolved at `since` or later.

    A producer's retries differ in `deadline` or `proof`, so each is a dead letter of its own.
    """
    resolved = dead_letters.alias()
    digests = select(resolved.c.command_digest).where(resolved.c.resolved_at >= since)
    update = dead_letters.update().where(
        dead_letters.c.resolved_at.is_(None), dead_letters.c.command_digest.in_(digests)
    )
    with database.begin_write() as (connection, clock):
        connection.execute(update.values(resolved_at=clock()))
