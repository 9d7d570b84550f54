"""Delete dead letters by filter, by subject or by age."""

from collections.abc import Collection, Iterator

from sqlalchemy import Connection, select, tuple_

from settleq.ledger.backends.base import Database
from settleq.ledger.dead_letters.queries import ARRIVAL_ORDER, DeadLetterFilter
from settleq.ledger.reader import SubjectKey
from settleq.ledger.tables import dead_letters
from settleq.protocol.values import TimestampMicros


def purge_dead_letters(database: Database, criteria: DeadLetterFilter) -> Iterator[int]:
    """Delete the dead letters that match `criteria`, oldest first.

    Each page is deleted in its own transaction, after which its row count is yielded.
    """
    query = select(*ARRIVAL_ORDER).where(*criteria.iter_conditions())
    for rows in database.iter_pages(query, *ARRIVAL_ORDER):
        ids = [row.id for row in rows]
        with database.begin_write() as (connection, _):
            connection.execute(dead_letters.delete().where(dead_letters.c.id.in_(ids)))
        yield len(ids)


def delete_by_subject(connection: Connection, subject_keys: Collection[SubjectKey]) -> int:
    """Delete the dead letters of `subject_keys`, resolved or not, and return their count."""
    key_columns = tuple_(dead_letters.c.workspace, dead_letters.c.subject)
    delete = dead_letters.delete().where(key_columns.in_(list(subject_keys)))
    return connection.execute(delete).rowcount


def delete_resolved(database: Database, cutoff: TimestampMicros, workspace_id: str | None) -> None:
    """Delete the dead letters resolved before `cutoff`, in `workspace_id` or in all workspaces."""
    delete = dead_letters.delete().where(dead_letters.c.resolved_at < cutoff)
    if workspace_id:
        delete = delete.where(dead_letters.c.workspace == workspace_id)
    with database.begin_write() as (connection, _):
        connection.execute(delete)
