"""The commands on the ledger itself: `migrate`, `log`, `verify` and `rebuild`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import DATABASE_SETTINGS, JsonOption, WorkspaceArgument, with_settings
from settleq.cli.output import format_count, print_error, print_json, print_line, show_progress
from settleq.protocol.errors import UnavailableError
from settleq.protocol.values import WorkspaceId
from settleq.settings import Settings
lazy from settleq.admin import maintenance
lazy from settleq.admin.database import open_database
lazy from settleq.admin.fact_log import FactLogFilter, LogFollower, flatten_log_entry
lazy from settleq.cli.log_entries import format_log_entry

app = CommandGroup(section="Ledger")

_POLL_INTERVAL_SECONDS = 0.25
_OUTAGE_DELAY_SECONDS = 2


@app.command("migrate")
@with_settings(*DATABASE_SETTINGS)
def migrate_schema(settings: Settings) -> None:
    """Create or upgrade the database schema.

    It is safe to repeat.
    """
    with open_database(settings) as database:
        result = maintenance.migrate_schema(database)
    print_line(f"The schema is {'now' if result.is_changed else 'already'} at {result.revision}.")


@app.command("log")
@with_settings(*DATABASE_SETTINGS)
def print_fact_log(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    path: Annotated[
        str | None,
        typer.Option("--path", metavar="PATH", help="Only operations that may change this path."),
    ] = None,
    operation_id: Annotated[
        str | None, typer.Option("--operation", metavar="ID", help="Only this operation.")
    ] = None,
    episode_id: Annotated[
        str | None,
        typer.Option("--episode", metavar="ID", help="Only this episode and its operations."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new facts, until Ctrl-C.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a workspace's facts, oldest first."""
    log_filter = FactLogFilter(path, operation_id, episode_id)
    with open_database(settings) as database:
        follower = LogFollower(database, WorkspaceId(workspace_id), log_filter)
        while True:
            try:
                for entry in follower.iter_new_entries():
                    if as_json:
                        print_json(flatten_log_entry(entry))
                    else:
                        print_line(format_log_entry(entry))
            except UnavailableError as error:
                if not follow or follower.cursor is None:
                    raise
                print_error(str(error))
                time.sleep(_OUTAGE_DELAY_SECONDS)
            if not follow:
                return
            sys.stdout.flush()
            time.sleep(_POLL_INTERVAL_SECONDS)


@app.command("verify")
@with_settings(*DATABASE_SETTINGS)
def verify_ledger(settings: Settings, as_json: JsonOption = False) -> None:
    """Check the hash chains, rules, projections and evidence.

    Exits 1 if it finds corruption.
    """
    with open_database(settings) as database, _show_findings("Verifying", as_json) as on_progress:
        report = maintenance.verify_ledger(database, on_progress)
    finding_count = len(report.findings)
    verdict = format_count(finding_count, "problem") if finding_count else "all sound"
    _exit_with_summary(report, verdict, as_json)


@app.command("rebuild")
@with_settings(*DATABASE_SETTINGS)
def rebuild_projections(settings: Settings, as_json: JsonOption = False) -> None:
    """Rebuild the projections from the facts.

    It is safe while workers run. Exits 1 if it finds corrupt facts.
    """
    with open_database(settings) as database, _show_findings("Rebuilding", as_json) as on_progress:
        report = maintenance.rebuild_projections(database, on_progress)
    verdict = f"{format_count(len(report.rebuilt_workspace_ids), 'workspace')} needed rebuilding"
    _exit_with_summary(report, verdict, as_json)


@contextmanager
def _show_findings(
    description: str, as_json: bool
) -> Iterator[Callable[[maintenance.AuditReport], None]]:
    """Draw a progress bar, and yield a function that prints the findings of one batch."""
    with show_progress(description) as advance_progress:

        def print_findings(report: maintenance.AuditReport) -> None:
            for finding in report.findings:
                if as_json:
                    print_json(finding)
                else:
                    print_line(f"{finding.workspace}: {finding.part}: {finding.problem}")
            advance_progress(report.fact_count)

        yield print_findings


def _exit_with_summary(report: maintenance.AuditReport, verdict: str, as_json: bool) -> None:
    if not as_json:
        print_line(
            f"{format_count(report.fact_count, 'fact')} in"
            f" {format_count(report.workspace_count, 'workspace')}: {verdict}."
        )
        if report.unchecked_count:
            print_line(
                f"{format_count(report.unchecked_count, 'encrypted artifact')} went unchecked. To"
                " check them, add their keys to SETTLEQ_ARTIFACT_KEYS."
            )
        for hint in report.hints:
            print_line(hint)
    raise typer.Exit(1 if report.findings else 0)
