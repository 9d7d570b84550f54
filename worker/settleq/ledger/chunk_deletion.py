"""Deletion of the chunks that no request binds, once their upload has expired.

An erasure unbinds an operation's chunks and expires its upload, so workers finish one that was
interrupted. Each transaction deletes only a few chunks, because SQLite overwrites every byte while
it holds the write lock.
"""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, Table, and_, exists, select

from settleq.ledger.backends.base import Database, bind_keys
from settleq.ledger.reader import SubjectKey
from settleq.ledger.tables import chunk_bindings, chunks, uploads

_CHUNKS_PER_TRANSACTION = 4

IS_UNBOUND = ~exists().where(*(column == chunks.c[column.name] for column in chunk_bindings.c))
"""The condition that no request binds a row of `chunks`."""


def sweep_uploads(database: Database) -> bool:
    """Delete a few chunks of the upload that expired first, and return whether there was one."""
    with database.begin_read() as (connection, clock):
        rows = database.execute(connection, database.queries.expired_upload, {"now": clock()})
    for workspace_id, operation_id in rows:
        delete_expired_chunks(database, (workspace_id, operation_id))
    return bool(rows)


def expire_uploads(
    database: Database, connection: Connection, subject_keys: Collection[SubjectKey]
) -> list[SubjectKey]:
    """Unbind and expire the chunks of `subject_keys`, and return the keys that have any.

    The transaction of `connection` must have locked their workspaces.
    """
    rows = database.execute(connection, database.queries.any_chunk, bind_keys(subject_keys))
    keys = [(workspace_id, operation_id) for workspace_id, operation_id, digest in rows if digest]
    for key in keys:
        connection.execute(chunk_bindings.delete().where(_match_operation(chunk_bindings, key)))
        database.write_changes(connection, {("upsert", uploads): [(*key, 0)]})
    return keys


def delete_expired_chunks(database: Database, key: SubjectKey) -> bool:
    """Delete a few unbound chunks of the operation `key`, and return whether more may remain.

    Nothing is deleted unless its upload is expired, so a new chunk stops the deletion.
    """
    is_upload, is_chunk = _match_operation(uploads, key), _match_operation(chunks, key)
    with database.begin_transaction(write=True) as connection:
        clock = database.start_transaction(connection, write=True, lock=[key[0]]).clock
        expiry_time = connection.scalar(select(uploads.c.expires_at).where(is_upload))
        if expiry_time is None or expiry_time >= clock():
            return False
        query = select(chunks.c.digest).where(is_chunk, IS_UNBOUND).limit(_CHUNKS_PER_TRANSACTION)
        digests = connection.scalars(query).all()
        connection.execute(chunks.delete().where(is_chunk, chunks.c.digest.in_(digests)))
        if len(digests) == _CHUNKS_PER_TRANSACTION:
            return True
        connection.execute(uploads.delete().where(is_upload))
        return False


def _match_operation(table: Table, key: SubjectKey) -> ColumnElement[bool]:
    return and_(table.c.workspace == key[0], table.c.operation == key[1])
