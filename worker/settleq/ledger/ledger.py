"""The transaction in which commands take effect: lock, load, decide, append."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager

from sqlalchemy import Connection

from settleq.core.rules import dispatch, scheduling, validation
from settleq.ledger import dead_letters
from settleq.ledger.backends.base import Database, ParameterValues, RefusedWriteError, bind_keys
from settleq.ledger.batch import Batch, get_subject_keys, get_workspace_ids
from settleq.ledger.reader import SqlLedgerReader, SubjectKey
from settleq.ledger.row_changes import build_row_changes
from settleq.protocol.deliveries import (
    Delivery,
    InvalidDelivery,
    build_poison_error,
    reject_delivery,
)
from settleq.protocol.errors import RejectedError, SetupError, UnavailableError
from settleq.protocol.proofs import Keyring
from settleq.protocol.replies import DeliveryResult, WakeUp
from settleq.protocol.values import OperationId, TimestampMicros, WorkspaceId
lazy from settleq.ledger.dry_run import DryRunLedgerReader, Overlay

logger = logging.getLogger(__name__)

_MAX_DATABASE_ERROR_LENGTH = 300

type ApplyFunction = Callable[[Sequence[Delivery]], Iterator[DeliveryResult]]
type _WaitersByWorkspace = dict[WorkspaceId, list[OperationId]]
type _WakeUpsByWorkspace = dict[WorkspaceId, list[WakeUp]]


class _ConcurrentOpenError(Exception):
    """Another worker opened a workspace between this transaction's lock and its read."""


class Ledger:
    """The write path of `database`. `keyring` verifies the proofs of signed commands."""

    def __init__(self, database: Database, keyring: Keyring) -> None:
        self.database = database
        self._keyring = keyring
        self._excluded_from_sweep: set[WorkspaceId] = set()

    def apply_batch(self, deliveries: Sequence[Delivery]) -> list[DeliveryResult]:
        """Commit a non-empty prefix of `deliveries`, usually all, and return its results.

        Raises `UnavailableError` during an outage. The commit may have succeeded, in which case a
        retry is adopted. Raises `SetupError` if the ledger or its schema version is wrong.
        """
        try:
            return self._commit_deliveries(deliveries)
        except UnavailableError, SetupError:
            raise
        except Exception:
            # The cause is either a race to open a workspace, which a retry resolves, or a single
            # command, which bisecting the batch isolates.
            if len(deliveries) > 1:
                return self.apply_batch(deliveries[: len(deliveries) // 2])
        try:
            return self._commit_deliveries(deliveries)
        except UnavailableError, SetupError:
            raise
        except Exception as error:
            if isinstance(deliveries[0], InvalidDelivery):
                raise
            rejection = _convert_to_rejection(error)
            return self._commit_deliveries([reject_delivery(deliveries[0], rejection)])

    def apply_all(self, deliveries: Sequence[Delivery]) -> Iterator[DeliveryResult]:
        """Call `apply_batch` until all `deliveries` are committed, and yield their results."""
        while deliveries:
            results = self.apply_batch(deliveries)
            yield from results
            deliveries = deliveries[len(results) :]

    @contextmanager
    def begin_dry_run(self) -> Iterator[ApplyFunction]:
        """Yield a function that predicts `apply_all` on one snapshot and its own earlier calls."""

        def predict_all(deliveries: Sequence[Delivery]) -> Iterator[DeliveryResult]:
            while deliveries:
                with closing(DryRunLedgerReader(connection, self.database, overlay)) as reader:
                    reader.load_workspaces(get_workspace_ids(deliveries))
                    batch = self._create_batch(reader, clock())
                    batch.decide_deliveries(deliveries)
                    overlay.save_changes(build_row_changes(reader, overlay.cipher))
                yield from batch.results
                deliveries = deliveries[len(batch.results) :]

        with (
            self.database.begin_read() as (connection, clock),
            closing(Overlay(self.database.cipher)) as overlay,
        ):
            yield predict_all

    def sweep_waiters(self) -> dict[WorkspaceId, list[WakeUp]] | None:
        """Expire waiters and advance stalled wait queues, a bounded number in one call.

        Return the wake-ups of each workspace that changed, or None if no sweep was pending.
        """
        with self.database.begin_read() as (connection, clock):
            pending = self._load_pending_sweep(connection, clock())
        if not pending:
            self._excluded_from_sweep.clear()
            return None
        wake_ups = self._sweep_workspaces(pending)
        # A corrupt workspace stays pending, so it is excluded until the others have been swept.
        self._excluded_from_sweep |= pending.keys() - wake_ups.keys()
        return wake_ups

    @contextmanager
    def lock_workspaces(
        self, workspace_ids: Collection[WorkspaceId], subject_keys: Collection[SubjectKey] = ()
    ) -> Iterator[tuple[Connection, SqlLedgerReader, TimestampMicros]]:
        """Lock and load `workspace_ids`, and on exit commit the facts recorded in their aggregates.

        Yield the connection, the reader that holds the aggregates, and the database's time. The
        histories of `subject_keys` are read in the same round trip as the lock. Raises what
        `Database.begin_transaction` raises.
        """
        database = self.database
        with (
            database.begin_transaction(write=True) as connection,
            closing(SqlLedgerReader(connection, database)) as reader,
        ):
            reads = reader.build_initial_queries(workspace_ids, subject_keys)
            clock, locked_ids, result_sets = database.start_transaction(
                connection, write=True, lock=workspace_ids, reads=reads
            )
            reader.load_rows(subject_keys, *result_sets)
            for workspace_id in reader.committed_states:
                if (
                    workspace_id not in locked_ids
                    and not reader.workspaces[workspace_id].corruption
                ):
                    raise _ConcurrentOpenError(workspace_id)
            yield connection, reader, clock()
            if changes := build_row_changes(reader, database.cipher):
                database.commit_changes(connection, changes)

    def _create_batch(self, reader: SqlLedgerReader, now: TimestampMicros) -> Batch:
        return Batch(reader, self._keyring, now)

    def _commit_deliveries(self, deliveries: Sequence[Delivery]) -> list[DeliveryResult]:
        workspace_ids, subject_keys = get_workspace_ids(deliveries), get_subject_keys(deliveries)
        with self.lock_workspaces(workspace_ids, subject_keys) as (connection, reader, now):
            batch = self._create_batch(reader, now)
            batch.decide_deliveries(deliveries)
            dead_letters.record_dead_letters(self.database, connection, batch.dead_letters, now)
            dead_letters.resolve_by_command(connection, batch.resolving_commands, now)
        return batch.results

    def _load_pending_sweep(
        self, connection: Connection, now: TimestampMicros
    ) -> _WaitersByWorkspace:
        excluded_keys = [(workspace_id,) for workspace_id in self._excluded_from_sweep]
        values: ParameterValues = {"now": now, **bind_keys(excluded_keys)}
        statements = [(query, values) for query in self.database.queries.pending_sweep]
        pending = defaultdict(list)
        for rows in self.database.execute_all(connection, statements):
            for workspace_id, operation_id in rows:
                pending[workspace_id].append(operation_id)
        return pending

    def _sweep_workspaces(self, pending: _WaitersByWorkspace) -> _WakeUpsByWorkspace:
        waiter_keys = [
            (workspace_id, operation_id)
            for workspace_id, operation_ids in pending.items()
            for operation_id in operation_ids
        ]
        wake_ups = {}
        try:
            with self.lock_workspaces(pending) as (_, reader, now):
                reader.prefetch(waiter_keys, releasing_ids=pending)
                for workspace_id, workspace in reader.workspaces.items():
                    scheduling.sweep_workspace(workspace, pending[workspace_id], now)
                    if workspace.new_facts:
                        wake_ups[workspace_id] = dispatch.build_wake_ups(workspace, start_index=0)
        except (RefusedWriteError, _ConcurrentOpenError) as error:
            if len(pending) == 1:
                logger.error(
                    "The database refused the sweep of workspace %s (%s). Run `settleq verify`.",
                    *pending,
                    error,
                )
                return {}
            # The error does not identify the workspace, so retry each in its own transaction.
            wake_ups = {}
            for workspace_id, operation_ids in pending.items():
                wake_ups |= self._sweep_workspaces({workspace_id: operation_ids})
        return wake_ups


def _convert_to_rejection(error: Exception) -> RejectedError:
    """Return the rejection for a command that raised `error` alone, and log an unexpected one."""
    if isinstance(error, RefusedWriteError):
        cause = str(error)[:_MAX_DATABASE_ERROR_LENGTH]
        return validation.build_corrupt_error(f"the database refused its rows ({cause})")
    logger.error("Applying a command raised an unexpected error.", exc_info=error)
    return build_poison_error(f"Applying this command raised {type(error).__name__}.")
