"""Selecting, listing, exporting and purging dead letters."""

from base64 import b64encode
from collections.abc import Iterator

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import astuple, replace

from settleq.admin.database import fetch_database_time, subtract_seconds
from settleq.admin.progress import ProgressCallback, ignore_progress
from settleq.ledger import dead_letters
from settleq.ledger.backends.base import Database
from settleq.ledger.dead_letters import DeadLetter, DeadLetterFilter
from settleq.protocol.errors import ArgumentError, RejectionCode
from settleq.protocol.text import quote_truncated

__all__ = [
    "DeadLetter",
    "DeadLetterSelection",
    "ExportedDeadLetter",
    "PurgePlan",
    "execute_purge",
    "export_dead_letters",
    "iter_dead_letters",
    "plan_purge",
    "resolve_selection",
]


class DeadLetterSelection(Struct, frozen=True, kw_only=True):
    """The unresolved dead letters that an operator asks for. All given conditions must hold."""

    ids: tuple[str, ...] = ()
    code: RejectionCode | None = None
    workspace_id: str | None = None
    older_than: float | None = None
    """The minimum number of seconds since the first rejection."""
    newer_than: float | None = None
    """The maximum number of seconds since the first rejection."""
    select_all: bool = False
    """Whether a selection with no condition is intentional."""

    @property
    def has_conditions(self) -> bool:
        """Whether any id or filter is set."""
        filters = self.code, self.workspace_id, self.older_than, self.newer_than
        return bool(self.ids) or any(value is not None for value in filters)

    def validate_explicit(self) -> None:
        """Raise `ArgumentError` if there is neither a condition nor `select_all`.

        An omitted argument must never make an action apply to every dead letter.
        """
        if not (self.select_all or self.has_conditions):
            raise ArgumentError(
                "No dead letter is selected. Give ids from `settleq dlq list`, or a filter, or"
                " select all of them explicitly.",
                parameter="select_all",
            )


class ExportedDeadLetter(DeadLetter, frozen=True):
    """A dead letter with its unredacted body: in `text` if that is UTF-8, or else in `base64`."""

    text: str | UnsetType = UNSET
    base64: str | UnsetType = UNSET


class PurgePlan(Struct, frozen=True):
    """The dead letters that `execute_purge` will delete."""

    dead_letter_filter: DeadLetterFilter
    dead_letter_count: int
    needs_confirmation: bool
    """Whether it affects dead letters that the operator did not name by id."""


def iter_dead_letters(database: Database, selection: DeadLetterSelection) -> Iterator[DeadLetter]:
    """Return the dead letters of `selection`, oldest first, with redacted previews.

    Raises `ArgumentError` if one of `selection.ids` is not an unresolved dead letter.
    """
    return dead_letters.iter_dead_letters(database, resolve_selection(database, selection))


def export_dead_letters(
    database: Database, selection: DeadLetterSelection
) -> Iterator[ExportedDeadLetter]:
    """Yield the dead letters of `selection`, oldest first, with their unredacted bodies.

    Raises `ArgumentError` for an unknown id, `CorruptError` if a body is corrupt, and `SetupError`
    if its key is missing.
    """
    dead_letter_filter = resolve_selection(database, selection)
    for batch in dead_letters.iter_batches_with_bodies(database, dead_letter_filter):
        for dead_letter, body in batch:
            exported = ExportedDeadLetter(*astuple(dead_letter))
            try:
                exported = replace(exported, text=body.decode())
            except UnicodeDecodeError:
                exported = replace(exported, base64=b64encode(body).decode())
            yield exported


def plan_purge(database: Database, selection: DeadLetterSelection) -> PurgePlan:
    """Count the dead letters of `selection`, and change nothing.

    Raises `ArgumentError` if `selection` is not explicit or has an unknown id.
    """
    selection.validate_explicit()
    dead_letter_filter = resolve_selection(database, selection)
    dead_letter_count = dead_letters.count_dead_letters(database, dead_letter_filter)
    return PurgePlan(
        dead_letter_filter,
        dead_letter_count,
        needs_confirmation=dead_letter_count > 0 and not selection.ids,
    )


def execute_purge(
    database: Database, plan: PurgePlan, on_progress: ProgressCallback = ignore_progress
) -> int:
    """Permanently delete the dead letters of `plan`, and return their number."""
    purged_count = 0
    for batch_size in dead_letters.purge_dead_letters(database, plan.dead_letter_filter):
        purged_count += batch_size
        on_progress(batch_size)
    database.purge_deleted_data()
    return purged_count


def resolve_selection(
    database: Database, selection: DeadLetterSelection, *, include_resolved: bool = False
) -> DeadLetterFilter:
    """Convert `selection` to a filter that ends at the current time.

    An action therefore never affects a dead letter that arrives after the count was confirmed.
    """
    id_filter = DeadLetterFilter(ids=selection.ids, include_resolved=include_resolved)
    if selection.ids:
        matches = dead_letters.iter_dead_letters(database, id_filter)
        if unknown_ids := set(selection.ids) - {dead_letter.id for dead_letter in matches}:
            raise ArgumentError(
                f"No unresolved dead letter has the id {quote_truncated(min(unknown_ids))}. See"
                " `settleq dlq list`.",
                parameter="ids",
            )
    now = fetch_database_time(database)
    return replace(
        id_filter,
        code=selection.code,
        workspace=selection.workspace_id,
        before=subtract_seconds(now, selection.older_than or 0),
        after=None if selection.newer_than is None else subtract_seconds(now, selection.newer_than),
    )
