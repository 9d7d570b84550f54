"""Erasure of artifact bodies. Only an administrator may erase, so the queue has no such command."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, FromClause, and_, bindparam, select

from settleq.core import facts
from settleq.core.facts import Artifact
from settleq.core.rules.artifacts import record_erasure, validate_inputs_not_in_use
from settleq.ledger import tables
from settleq.ledger.backends.base import Database
from settleq.ledger.chunk_deletion import delete_expired_chunks, expire_uploads
from settleq.ledger.dead_letters import delete_by_subject
from settleq.ledger.ledger import Ledger
from settleq.ledger.reader import SqlLedgerReader, SubjectKey
from settleq.protocol.errors import CorruptError, build_unknown_workspace_error
from settleq.protocol.proofs import Keyring
from settleq.protocol.values import TimestampMicros, WorkspaceId

# The parameters have a prefix, because SQLAlchemy reserves column names for the SET clause.
_CLEAR_BODY = (
    tables.artifacts.update()
    .where(*(column == bindparam(f"row_{column.name}") for column in tables.artifacts.primary_key))
    .values(body=None, key_id=None)
)


class Eraser:
    """The erasure of subjects in `database`. Each `Erased` fact names `actor`."""

    def __init__(self, database: Database, actor: str) -> None:
        self._ledger = Ledger(database, Keyring())
        self._actor = actor

    def erase_subjects(
        self, subject_keys: Sequence[SubjectKey], *, with_stored: bool = False
    ) -> None:
        """Erase the bodies, chunks and dead letters of `subject_keys`, and record `Erased` facts.

        A subject is an operation or a stored input. `with_stored` also erases the stored input of
        each operation, which other operations may share. The call is atomic and idempotent. Chunks
        become unreadable with the rest, and are then deleted in transactions of their own.

        Raises `RejectedError` if a workspace or a subject is unknown, if an operation has not
        ended, or if such an operation needs one of the stored inputs. Raises `CorruptError` if a
        workspace is corrupt.
        """
        database = self._ledger.database
        workspace_ids = {workspace_id for workspace_id, _ in subject_keys}
        with self._ledger.lock_workspaces(workspace_ids) as (connection, reader, now):
            reader.prefetch(subject_keys, releasing_ids=())
            upload_keys = expire_uploads(database, connection, subject_keys)
            artifacts_to_erase: dict[SubjectKey, list[Artifact]] = {}
            for workspace_id, subject in subject_keys:
                workspace = reader.workspaces[workspace_id]
                key, has_facts = (workspace_id, subject), reader.load_history(workspace_id, subject)
                if not has_facts and (delete_by_subject(connection, [key]) or key in upload_keys):
                    continue  # It was never requested. Without a fact, its id stays unused.
                workspace.validate_exists()
                artifacts_to_erase[workspace_id, subject] = record_erasure(
                    workspace, subject, self._actor, now
                )
                if with_stored and (requested := workspace.find_event(subject, facts.Requested)):
                    input_subject = requested.input.body.subject
                    artifacts_to_erase[workspace_id, input_subject] = record_erasure(
                        workspace, input_subject, self._actor, now
                    )
            _validate_stored_inputs_unused(connection, reader, artifacts_to_erase)
            _clear_bodies(connection, artifacts_to_erase)
            delete_by_subject(connection, artifacts_to_erase)
        for key in upload_keys:
            while delete_expired_chunks(database, key):
                pass


def _validate_stored_inputs_unused(
    connection: Connection, reader: SqlLedgerReader, subject_keys: Iterable[SubjectKey]
) -> None:
    """Raise `RejectedError` if a holder or a waiter needs a stored input in `subject_keys`."""
    stored_subjects: dict[WorkspaceId, set[str]] = defaultdict(set)
    for workspace_id, subject in subject_keys:
        if reader.workspaces[workspace_id].find_event(subject, facts.Stored):
            stored_subjects[workspace_id].add(subject)
    for workspace_id, subjects in stored_subjects.items():
        waiters = tables.lines.select().where(tables.lines.c.workspace == workspace_id)
        waiter_keys = [(row.workspace, row.operation) for row in connection.execute(waiters)]
        reader.prefetch(waiter_keys, releasing_ids=())
        validate_inputs_not_in_use(reader.workspaces[workspace_id], subjects)


def _clear_bodies(
    connection: Connection, artifacts_by_subject: Mapping[SubjectKey, Sequence[Artifact]]
) -> None:
    parameters = [
        {"row_workspace": workspace_id, "row_id": artifact.id, "row_digest": artifact.digest}
        for (workspace_id, _), artifacts in artifacts_by_subject.items()
        for artifact in artifacts
    ]
    if parameters:
        connection.execute(_CLEAR_BODY, parameters)


def find_erased_subjects(
    database: Database, subject_keys: Collection[SubjectKey], *, by_input: bool = False
) -> set[SubjectKey]:
    """Return the `subject_keys` that are erased. A subject whose facts are corrupt is omitted.

    With `by_input`, return the operations whose input is erased, which may be a stored input.
    """
    erased_keys: set[SubjectKey] = set()
    if not subject_keys:
        return erased_keys
    with (
        database.begin_read() as (connection, _),
        closing(SqlLedgerReader(connection, database)) as reader,
    ):
        reader.load_workspaces({workspace_id for workspace_id, _ in subject_keys})
        reader.prefetch(subject_keys, releasing_ids=())
        for key in subject_keys:
            workspace, subject = reader.workspaces[key[0]], key[1]
            with suppress(CorruptError):
                if by_input and (requested := workspace.find_event(subject, facts.Requested)):
                    subject = requested.input.body.subject
                if workspace.find_event(subject, facts.Erased):
                    erased_keys.add(key)
    return erased_keys


def iter_erasable_subjects(
    database: Database, cutoff: TimestampMicros, workspace_id: WorkspaceId | None
) -> Iterator[SubjectKey]:
    """Yield the unerased subjects older than `cutoff`, in `workspace_id` or in all workspaces.

    These are the operations that ended before `cutoff`, and the inputs stored before `cutoff` that
    no remaining operation refers to. Raises `RejectedError` if `workspace_id` is unknown, and
    `CorruptError` if a fact cannot be decoded.
    """
    if workspace_id:
        _validate_workspace_exists(database, workspace_id)
    all_rows = _iter_unerased_rows(database, workspace_id)
    for row_workspace_id, rows in groupby(all_rows, lambda row: row.workspace):
        try:
            for subject in _iter_expired_subjects(rows, cutoff):
                yield row_workspace_id, subject
        except CorruptError as error:
            raise CorruptError(
                f"Workspace {row_workspace_id} is corrupt: {error}. Run `settleq verify`."
            ) from None


def _validate_workspace_exists(database: Database, workspace_id: WorkspaceId) -> None:
    query = tables.workspaces.select().where(tables.workspaces.c.workspace == workspace_id)
    with database.begin_read() as (connection, _):
        if connection.execute(query).first() is None:
            raise build_unknown_workspace_error(workspace_id)


def _iter_expired_subjects(rows: Iterable[Any], cutoff: TimestampMicros) -> Iterator[str]:
    """Yield the erasable subjects among one workspace's `rows`: operations, then stored inputs."""
    expired_inputs: list[str] = []
    referenced_inputs: set[str] = set()
    for row in rows:
        first_fact = facts.decode_fact(row.id, row.body)
        is_expired = row.end_id and facts.decode_fact(row.end_id, row.end_body).recorded_at < cutoff
        match first_fact.event:
            case facts.Requested() if is_expired:
                yield row.subject
            case facts.Requested() as requested:
                referenced_inputs.add(requested.input.body.subject)
            case facts.Stored() if first_fact.recorded_at < cutoff:
                expired_inputs.append(row.subject)
    yield from (subject for subject in expired_inputs if subject not in referenced_inputs)


def _iter_unerased_rows(database: Database, workspace_id: WorkspaceId | None) -> Iterator[Any]:
    """Yield the first fact of each unerased subject, joined with its end fact if it has one."""
    first_fact, end_fact, erased_fact = tables.facts, tables.facts.alias(), tables.facts.alias()
    join: FromClause = first_fact
    for alias, stage in ((end_fact, "end"), (erased_fact, facts.Erased.stage)):
        join = join.outerjoin(
            alias,
            and_(
                alias.c.workspace == tables.cast_subject_index_key(first_fact.c.workspace),
                alias.c.subject == first_fact.c.subject,
                alias.c.stage == stage,
            ),
        )
    query = (
        select(first_fact, end_fact.c.id.label("end_id"), end_fact.c.body.label("end_body"))
        .select_from(join)
        .where(first_fact.c.stage.in_([facts.Requested.stage, facts.Stored.stage]))
        .where(erased_fact.c.id.is_(None))
    )
    if workspace_id:
        query = query.where(first_fact.c.workspace == workspace_id)
    return database.iter_rows(query, *first_fact.primary_key)
