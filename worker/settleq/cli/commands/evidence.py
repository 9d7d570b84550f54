"""The commands on artifacts: `inspect`, `erase` and `reseal`."""

import sys
from typing import Annotated, Literal

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import (
    DATABASE_SETTINGS,
    REDIS_SETTINGS,
    JsonOption,
    WorkspaceArgument,
    YesOption,
    build_duration_option,
    confirm_action,
    get_default_actor,
    with_settings,
)
from settleq.cli.output import format_count, print_json, print_line, print_notice, show_progress
from settleq.protocol.errors import ArgumentError
from settleq.protocol.values import OperationId, WorkspaceId
from settleq.settings import Settings
lazy from settleq.admin import erasure, key_rotation
lazy from settleq.admin.database import open_database
lazy from settleq.admin.fact_log import flatten_log_entry
lazy from settleq.admin.operations import OperationReport, fetch_operation_report
lazy from settleq.admin.redis_erasure import Database
lazy from settleq.cli.log_entries import format_log_entry
lazy from settleq.cli.redis_erasure import erase_from_redis

app = CommandGroup(section="Ledger")


@app.command("inspect")
@with_settings(*DATABASE_SETTINGS)
def inspect_operation(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    operation_id: Annotated[str, typer.Argument(metavar="OPERATION", help="The operation's id.")],
    body_part: Annotated[
        Literal["input", "result"] | None,
        typer.Option(
            "--body",
            metavar="input|result",
            help="Print only this body, unredacted. Its SHA-256 is the digest in the fact.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show an operation's facts and evidence.

    Exits 1 if any evidence is missing.
    """
    with open_database(settings) as database:
        report = fetch_operation_report(
            database, WorkspaceId(workspace_id), OperationId(operation_id)
        )
    if body_part:
        _print_body(report.get_body(body_part))
        return
    if as_json:
        print_json(
            {
                "status": report.status,
                "facts": list(map(flatten_log_entry, report.entries)),
                "evidence": report.evidence,
                "dead_letters": report.dead_letters,
            }
        )
    else:
        _print_operation_report(operation_id, report)
    raise typer.Exit(0 if report.is_complete else 1)


@app.command("erase")
@with_settings(*REDIS_SETTINGS, *DATABASE_SETTINGS)
def erase_artifacts(
    settings: Settings,
    workspace_id: Annotated[
        str | None,
        typer.Argument(metavar="WORKSPACE", help="The workspace's id. Optional with --older-than."),
    ] = None,
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="OPERATION", help="The operation's id, or stored/ID for a stored input."
        ),
    ] = None,
    older_than: Annotated[
        float | None,
        build_duration_option("--older-than", "Erase everything that ended this long ago."),
    ] = None,
    redis_only: Annotated[
        bool,
        typer.Option("--redis-only", help="Only remove from Redis what the ledger has erased."),
    ] = False,
    assume_yes: YesOption = False,
) -> None:
    """Permanently erase the content of ended operations.

    It removes their inputs, uploads, previews and results from the ledger, from Redis and from
    Redis's files. The facts remain. Exits 3 if Redis is unreachable, and 1 if a copy remains there
    for another reason.
    """
    with open_database(settings) as database:
        if redis_only:
            if (workspace_id, older_than) != (None, None):
                raise ArgumentError("--redis-only takes neither WORKSPACE nor --older-than.")
        elif subject is None and older_than is not None:
            selected_id = WorkspaceId(workspace_id) if workspace_id else None
            _erase_by_age(database, older_than, selected_id, assume_yes)
        elif workspace_id is not None and subject is not None and older_than is None:
            erasure.erase_subject(database, WorkspaceId(workspace_id), subject, get_default_actor())
            print_line(f"Erased {subject} from the ledger. Copies in Git and backups remain.")
        else:
            raise ArgumentError(
                "Give WORKSPACE and OPERATION, or --older-than with an optional WORKSPACE."
            )
        erase_from_redis(settings, database, is_required=redis_only)


@app.command("reseal")
@with_settings(*DATABASE_SETTINGS)
def reseal_bodies(settings: Settings) -> None:
    """Encrypt every stored body with the first artifact key.

    Older keys can then be retired. Exits 1 if a body could not be decrypted.
    """
    with open_database(settings) as database, show_progress("Encrypting") as advance_progress:
        result = key_rotation.reseal_bodies(database, advance_progress)
    print_line(
        f"Encrypted {format_count(result.resealed_count, 'row')} with the key {result.key_id}."
    )
    if result.failed_count:
        print_notice(
            f"{format_count(result.failed_count, 'row')} could not be decrypted. `settleq doctor`"
            " reports missing keys, and `settleq verify` reports corruption."
        )
    raise typer.Exit(1 if result.failed_count else 0)


def _print_body(body: bytes) -> None:
    if sys.stdout.isatty():
        print_line(body.decode())
    else:
        sys.stdout.buffer.write(body)


def _print_operation_report(operation_id: str, report: OperationReport) -> None:
    print_line(f"Operation {operation_id} is {report.status}.")
    for entry in report.entries:
        print_line(format_log_entry(entry))
    for part, state in report.evidence.items():
        digest = f"  sha256 {report.digests[part]}" if part in report.digests else ""
        print_line(f"{part:>8}: {state}{digest}")
    for dead_letter in report.dead_letters:
        print_line(f"Dead letter {dead_letter.id}: {dead_letter.code}")


def _erase_by_age(
    database: Database, older_than: float, workspace_id: WorkspaceId | None, assume_yes: bool
) -> None:
    plan = erasure.plan_erasure(database, older_than, workspace_id)
    if plan.needs_confirmation and not assume_yes:
        confirm_action(f"Erase the content of {_format_erase_counts(plan.counts)} permanently?")
    with show_progress("Erasing", plan.counts.total) as advance_progress:
        counts = erasure.execute_erasure(database, plan, get_default_actor(), advance_progress)
    print_line(f"Erased {_format_erase_counts(counts)}.")


def _format_erase_counts(counts: erasure.ErasureCounts) -> str:
    text = format_count(counts.operation_count, "operation")
    if counts.stored_input_count:
        text += f" and {format_count(counts.stored_input_count, 'stored input')}"
    return text
