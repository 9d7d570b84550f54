"""Migrating the schema, verifying the ledger and rebuilding its projections."""

from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from settleq.admin.progress import ignore_progress
from settleq.ledger import schema
from settleq.ledger.audit.findings import AuditResult, Finding
from settleq.ledger.backends.base import Database
from settleq.ledger.tables import REVISION

# A migration needs neither.
lazy from settleq.ledger.audit import rebuild, verify


class MigrationResult(Struct, frozen=True):
    """The outcome of `migrate_schema`."""

    revision: str
    is_changed: bool


class AuditReport(Struct, frozen=True):
    """The outcome of a verification or a rebuild, or of one batch of its workspaces."""

    workspace_count: int
    fact_count: int
    findings: tuple[Finding, ...]
    rebuilt_workspace_ids: tuple[str, ...]
    unchecked_count: int
    """The number of bodies that were not checked, because their artifact key is missing."""
    hints: tuple[str, ...] = ()
    """The remedies for the findings. The report of a single batch has none."""


type AuditCallback = Callable[[AuditReport], None]
"""A function that is called with the report of each batch of workspaces."""


def migrate_schema(database: Database) -> MigrationResult:
    """Create or upgrade the schema of `database`. Repeating the call is safe.

    Raises `SetupError` if the schema is newer than this release, or corrupt.
    """
    is_changed = schema.migrate_schema(database)
    schema.validate_schema(database)
    return MigrationResult(REVISION, is_changed)


def verify_ledger(database: Database, on_progress: AuditCallback = ignore_progress) -> AuditReport:
    """Check the hash chains, the rules, the projections and the evidence in `database`.

    Corruption is returned in `findings`, not raised.
    """
    report = _combine_results(verify.verify_ledger(database), on_progress)
    corrupt_parts = {finding.part for finding in report.findings}
    hints = []
    if "projections" in corrupt_parts:
        hints.append("Run `settleq rebuild` to restore the projections.")
    if "dead letters" in corrupt_parts:
        hints.append("Remove corrupt dead letters with `settleq dlq purge ID`.")
    if corrupt_parts - {"projections", "dead letters"}:
        hints.append("Only projections can be rebuilt. Restore the rest from a backup.")
    return replace(report, hints=tuple(hints))


def rebuild_projections(
    database: Database, on_progress: AuditCallback = ignore_progress
) -> AuditReport:
    """Rebuild the projections in `database` from its facts. This is safe while workers run.

    A workspace whose facts are corrupt is left unchanged, and returned in `findings`.
    """
    report = _combine_results(rebuild.rebuild_projections(database), on_progress)
    hint = "Workspaces with corrupt facts were left unchanged. Restore them from a backup."
    return replace(report, hints=(hint,)) if report.findings else report


def _combine_results(results: Iterable[AuditResult], on_progress: AuditCallback) -> AuditReport:
    total = AuditResult()
    for result in results:
        on_progress(_build_report(result))
        total.merge(result)
    return _build_report(total)


def _build_report(result: AuditResult) -> AuditReport:
    return AuditReport(
        result.workspace_count,
        result.fact_count,
        tuple(result.findings),
        tuple(result.rebuilt_workspaces),
        result.unchecked_count,
    )
