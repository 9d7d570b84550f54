"""Permanently erasing artifact bodies, of one operation or by age. The facts remain."""

from collections.abc import Iterable

from msgspec import Struct

from settleq.admin.database import fetch_database_time, subtract_seconds
from settleq.admin.progress import ProgressCallback, ignore_progress
from settleq.core.subjects import is_operation_subject
from settleq.internal.batching import iter_batches
from settleq.ledger.backends.base import Database
from settleq.ledger.dead_letters import delete_resolved
from settleq.ledger.erasure import Eraser, iter_erasable_subjects
from settleq.ledger.reader import SubjectKey
from settleq.protocol.values import TimestampMicros, WorkspaceId


class ErasureCounts(Struct, frozen=True):
    """The number of subjects of each kind in an erasure."""

    operation_count: int = 0
    stored_input_count: int = 0

    @property
    def total(self) -> int:
        """The number of subjects of both kinds."""
        return self.operation_count + self.stored_input_count


class ErasurePlan(Struct, frozen=True):
    """The subjects that `execute_erasure` will erase."""

    cutoff: TimestampMicros
    workspace_id: WorkspaceId | None
    counts: ErasureCounts

    @property
    def needs_confirmation(self) -> bool:
        """Whether any subject would be erased."""
        return self.counts.total > 0


def erase_subject(database: Database, workspace_id: WorkspaceId, subject: str, actor: str) -> None:
    """Erase the bodies and the dead letters of `subject`, and record that `actor` did so.

    `subject` is an operation id or `stored/ID`. An operation's stored input is erased with it.
    Repeating the call is safe. Raises `SettleqError` if the subject is unknown or still in use.
    """
    Eraser(database, actor).erase_subjects([(workspace_id, subject)], with_stored=True)
    database.purge_deleted_data()


def plan_erasure(
    database: Database, older_than: float, workspace_id: WorkspaceId | None = None
) -> ErasurePlan:
    """Count what ended more than `older_than` seconds ago, in `workspace_id` or in any workspace.

    It changes nothing. Raises `RejectedError` if `workspace_id` is unknown, and `CorruptError` if
    a fact is corrupt.
    """
    cutoff = subtract_seconds(fetch_database_time(database), older_than)
    subjects = iter_erasable_subjects(database, cutoff, workspace_id)
    return ErasurePlan(cutoff, workspace_id, _add_subjects(ErasureCounts(), subjects))


def execute_erasure(
    database: Database,
    plan: ErasurePlan,
    actor: str,
    on_progress: ProgressCallback = ignore_progress,
) -> ErasureCounts:
    """Erase the subjects of `plan` on behalf of `actor`, and return their numbers.

    It also deletes the dead letters that were resolved before the plan's cutoff.
    """
    erased_counts = ErasureCounts()
    if plan.counts.total:  # An empty plan was never confirmed, so it must erase nothing.
        eraser = Eraser(database, actor)
        subjects = iter_erasable_subjects(database, plan.cutoff, plan.workspace_id)
        for batch in iter_batches(subjects, len):
            eraser.erase_subjects(batch)
            erased_counts = _add_subjects(erased_counts, batch)
            on_progress(len(batch))
    delete_resolved(database, plan.cutoff, plan.workspace_id)
    database.purge_deleted_data()
    return erased_counts


def _add_subjects(counts: ErasureCounts, subjects: Iterable[SubjectKey]) -> ErasureCounts:
    operation_count, stored_input_count = counts.operation_count, counts.stored_input_count
    for _, subject in subjects:
        if is_operation_subject(subject):
            operation_count += 1
        else:
            stored_input_count += 1
    return ErasureCounts(operation_count, stored_input_count)
