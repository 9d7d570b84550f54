"""The registry of a ledger's artifact keys, and re-encryption with the current key.

The table `artifact_keys` has the id and the fingerprint of each key that a body may be encrypted
with. It lets a process detect a missing or wrong key before it reads or writes a body.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, Table, func, select

from settleq.internal.batching import iter_batches
from settleq.ledger.backends.base import Database
from settleq.ledger.encryption import ArtifactCipher, MissingKeyError
from settleq.ledger.tables import artifact_keys, artifacts, chunks, dead_letters
from settleq.protocol.errors import SetupError

ENCRYPTED_COLUMNS = frozendict(
    {artifacts: ("body",), chunks: ("body",), dead_letters: ("preview", "body")}
)
"""The tables with a `key_id` column, and the columns of each that this key encrypts."""


class ResealCounts(NamedTuple):
    """The result of re-encrypting one batch of rows."""

    resealed_count: int
    failed_count: int
    """The number of rows left unchanged, because their key is missing or they are corrupt."""


def list_missing_keys(database: Database) -> list[str]:
    """Return the ids of the keys that are registered in `database` but not configured.

    Raises `SetupError` if a configured key differs from the one registered under its id.
    """
    with database.begin_read() as (connection, _):
        return _load_missing_key_ids(connection, database.cipher)


def validate_artifact_keys(database: Database) -> None:
    """Raise `SetupError` if a configured key differs from the one `database` has under its id.

    Call this before decrypting: with a wrong key, every body would appear to be corrupt.
    """
    list_missing_keys(database)


def register_artifact_key(database: Database) -> list[str]:
    """Register the current key in `database`, and return the ids of the missing keys.

    A process calls this before it writes a body. Raises `SetupError` if a configured key is wrong,
    or if the ledger is encrypted and no key is configured.
    """
    cipher = database.cipher
    key_id = cipher.current_key_id
    with database.begin_write() as (connection, _):
        if key_id:
            insert = database.build_insert(artifact_keys).on_conflict_do_nothing()
            connection.execute(insert, {"id": key_id, "fingerprint": cipher.fingerprints[key_id]})
        missing_key_ids = _load_missing_key_ids(connection, cipher)
    if missing_key_ids and not key_id:
        raise SetupError(
            "This ledger is encrypted, but SETTLEQ_ARTIFACT_KEYS is not set. Give it the key"
            f" {missing_key_ids[0]} or, if that key is lost, a new key."
        )
    return missing_key_ids


def reseal_bodies(database: Database) -> Iterator[ResealCounts]:
    """Re-encrypt every body in `database` with the current key, and unregister the unused keys.

    Each batch of rows has its own transaction, after which its counts are yielded. Raises
    `SetupError` if no key is configured, or if a configured key is wrong.
    """
    cipher = database.cipher
    if cipher.current_key_id is None:
        raise SetupError("There is no key to encrypt with. Set SETTLEQ_ARTIFACT_KEYS.")
    register_artifact_key(database)
    for table in ENCRYPTED_COLUMNS:
        for rows in iter_batches(_iter_outdated_rows(database, table), lambda row: row[-1]):
            with database.begin_write() as (connection, _):
                successes = [_reseal_row(connection, cipher, table, row[:-1]) for row in rows]
            yield ResealCounts(successes.count(True), successes.count(False))
    _unregister_unused_keys(database)
    database.purge_deleted_data()


def _load_missing_key_ids(connection: Connection, cipher: ArtifactCipher) -> list[str]:
    missing_key_ids = []
    query = artifact_keys.select().order_by(artifact_keys.c.id)
    for key_id, fingerprint in connection.execute(query):
        if key_id not in cipher.fingerprints:
            missing_key_ids.append(key_id)
        elif cipher.fingerprints[key_id] != fingerprint:
            raise SetupError(
                f"The artifact key {key_id} does not match the fingerprint that this ledger has for"
                " that id. Restore its secret, or give the new secret a new id."
            )
    return missing_key_ids


def _list_key_columns(table: Table) -> list[Column[Any]]:
    """List the primary key of `table` in column order, which is that of the associated data."""
    return [column for column in table.c if column.primary_key]


def _iter_outdated_rows(database: Database, table: Table) -> Iterator[Any]:
    """Yield the key columns and the body size of each row that the current key did not encrypt."""
    query = select(*_list_key_columns(table), func.length(table.c.body)).where(
        table.c.body.is_not(None), table.c.key_id.is_distinct_from(database.cipher.current_key_id)
    )
    return database.iter_rows(query, *table.primary_key)


def _reseal_row(
    connection: Connection, cipher: ArtifactCipher, table: Table, row_key: Sequence[str]
) -> bool:
    """Re-encrypt the row of `table` with `row_key`. Return False if it cannot be decrypted."""
    column_names = ENCRYPTED_COLUMNS[table]
    conditions = [
        column == value for column, value in zip(_list_key_columns(table), row_key, strict=True)
    ]
    query = select(table.c.key_id, *table.c[column_names]).where(*conditions)
    # The row lock prevents writing back a body that is erased concurrently.
    row = connection.execute(query.with_for_update(key_share=True)).first()
    if row is None or row.body is None:
        return True
    ciphertexts = {}
    for column_name in column_names:
        try:
            plaintext = cipher.decrypt(row.key_id, getattr(row, column_name), *row_key)
        except MissingKeyError:
            return False
        if plaintext is None:
            return False
        ciphertexts[column_name] = cipher.encrypt(plaintext, *row_key)
    update = table.update().where(*conditions)
    connection.execute(update.values(key_id=cipher.current_key_id, **ciphertexts))
    return True


def _unregister_unused_keys(database: Database) -> None:
    with database.begin_write() as (connection, _):
        used_key_ids = {database.cipher.current_key_id}
        for table in ENCRYPTED_COLUMNS:
            used_key_ids.update(connection.scalars(select(table.c.key_id).distinct()))
        used_key_ids.discard(None)  # NOT IN matches no row if its list contains NULL.
        connection.execute(artifact_keys.delete().where(artifact_keys.c.id.not_in(used_key_ids)))
