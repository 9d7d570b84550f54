"""`settleq dlq` and its subcommands."""

from collections import Counter
from typing import Annotated, get_args

import msgspec
import typer
from msgspec.structs import replace

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import (
    DATABASE_SETTINGS,
    REDIS_SETTINGS,
    JsonOption,
    YesOption,
    build_duration_option,
    confirm_action,
    with_options,
    with_settings,
)
from settleq.cli.output import (
    format_count,
    format_timestamp,
    print_json,
    print_line,
    print_notice,
    show_progress,
)
from settleq.protocol.errors import ArgumentError, RejectionCode
from settleq.settings import Settings
lazy from settleq.admin import dead_letters
lazy from settleq.admin.database import open_database
lazy from settleq.admin.replay import ReplayOutcome, ReplayStatus, open_replay
lazy from settleq.cli.redis_erasure import erase_from_redis
lazy from settleq.protocol.replies import Refused, get_reply_status

app = CommandGroup(help="List, show, replay, export and purge dead letters.")

AllOption = Annotated[
    bool, typer.Option("--all", help="Select every dead letter, if no ID or filter is given.")
]


class DeadLetterOptions:
    """The settings and the selection that every `dlq` subcommand takes."""

    def __init__(
        self,
        settings: Settings,
        ids: Annotated[
            list[str] | None,
            typer.Argument(metavar="ID", help="Select only these dead letters."),
        ] = None,
        *,
        code: Annotated[
            RejectionCode | None,
            typer.Option(
                "--code",
                metavar="CODE",
                help=f"Select by rejection code: {', '.join(get_args(RejectionCode))}.",
            ),
        ] = None,
        workspace_id: Annotated[
            str | None, typer.Option("--workspace", metavar="ID", help="Select by workspace.")
        ] = None,
        older_than: Annotated[
            float | None,
            build_duration_option("--older-than", "Select by minimum time since first rejected."),
        ] = None,
        newer_than: Annotated[
            float | None,
            build_duration_option("--newer-than", "Select by maximum time since first rejected."),
        ] = None,
    ) -> None:
        self.settings = settings
        self.selection = dead_letters.DeadLetterSelection(
            ids=tuple(ids or ()),
            code=code,
            workspace_id=workspace_id,
            older_than=older_than,
            newer_than=newer_than,
        )


@app.command("list")
@with_settings(*DATABASE_SETTINGS)
@with_options(DeadLetterOptions)
def list_dead_letters(options: DeadLetterOptions, *, as_json: JsonOption = False) -> None:
    """List unresolved dead letters, oldest first."""
    is_empty = True
    with open_database(options.settings) as database:
        for dead_letter in dead_letters.iter_dead_letters(database, options.selection):
            is_empty = False
            if as_json:
                print_json(dead_letter)
            else:
                print_line(_format_dead_letter(dead_letter))
    if is_empty and not as_json:
        print_notice("No unresolved dead letter was found.")


@app.command("show")
@with_settings(*DATABASE_SETTINGS)
@with_options(DeadLetterOptions)
def show_dead_letters(options: DeadLetterOptions, *, as_json: JsonOption = False) -> None:
    """Print every field of dead letters except the body.

    It needs an ID or a filter. For the body, use `settleq dlq export`.
    """
    if not options.selection.has_conditions:
        raise ArgumentError(
            "No dead letter is selected. Give ids from `settleq dlq list`, or a filter."
        )
    with open_database(options.settings) as database:
        for dead_letter in dead_letters.iter_dead_letters(database, options.selection):
            if as_json:
                print_json(dead_letter)
                continue
            for field_name, value in msgspec.to_builtins(dead_letter).items():
                print_line(f"{field_name:>10}: {'-' if value is None else value}")
            print_line("")


@app.command("export")
@with_settings(*DATABASE_SETTINGS)
@with_options(DeadLetterOptions)
def export_dead_letters(options: DeadLetterOptions) -> None:
    """Print dead letters as JSON Lines, with unredacted bodies.

    A body is in `text` if it is UTF-8, and otherwise in `base64`.
    """
    with open_database(options.settings) as database:
        for dead_letter in dead_letters.export_dead_letters(database, options.selection):
            print_json(dead_letter)


@app.command("purge")
@with_settings(*REDIS_SETTINGS, *DATABASE_SETTINGS)
@with_options(DeadLetterOptions)
def purge_dead_letters(
    options: DeadLetterOptions, *, select_all: AllOption = False, assume_yes: YesOption = False
) -> None:
    """Permanently delete unresolved dead letters.

    It also removes their copies from Redis, as `settleq erase` does.
    """
    with open_database(options.settings) as database:
        plan = dead_letters.plan_purge(database, replace(options.selection, select_all=select_all))
        if plan.needs_confirmation and not assume_yes:
            confirm_action(f"Delete {_format_count(plan.dead_letter_count)} permanently?")
        with show_progress("Purging", plan.dead_letter_count) as advance_progress:
            purged_count = dead_letters.execute_purge(database, plan, advance_progress)
        print_line(f"Purged {_format_count(purged_count)}.")
        erase_from_redis(options.settings, database)


@app.command("replay")
@with_settings(*REDIS_SETTINGS, *DATABASE_SETTINGS)
@with_options(DeadLetterOptions)
def replay_dead_letters(
    options: DeadLetterOptions,
    *,
    select_all: AllOption = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Predict the outcomes, and write nothing.")
    ] = False,
    assume_yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Apply dead letters again, oldest first.

    Without IDs, it skips each command that could repeat a change or is harmful when late. With
    IDs, it also applies a command whose deadline has passed. It can be interrupted and run again.

    Exits 1 if a selected dead letter is still failing. A skipped one is no failure.
    """
    selection = replace(options.selection, select_all=select_all)
    status_counts: Counter[ReplayStatus] = Counter()
    with open_replay(options.settings, selection) as replay:
        if replay.needs_confirmation and not (dry_run or assume_yes):
            confirm_action(f"Replay up to {_format_count(replay.dead_letter_count)}?")
        with show_progress("Replaying", replay.dead_letter_count) as advance_progress:
            for outcome in replay.iter_outcomes(dry_run=dry_run):
                status_counts[outcome.status] += 1
                if as_json:
                    print_json(outcome)
                else:
                    print_line(_format_outcome(outcome))
                advance_progress(1)
    summary = _format_summary(status_counts)
    print_notice(f"Dry run, so nothing was written. {summary}" if dry_run else summary)
    raise typer.Exit(1 if status_counts["failing"] else 0)


def _format_summary(status_counts: Counter[ReplayStatus]) -> str:
    return (
        f"Of {_format_count(status_counts.total())}: {status_counts['applied']:,} applied,"
        f" {status_counts['adopted']:,} adopted, {status_counts['skipped']:,} skipped,"
        f" {status_counts['failing']:,} still failing."
    )


def _format_count(dead_letter_count: int) -> str:
    return format_count(dead_letter_count, "dead letter")


def _format_dead_letter(dead_letter: dead_letters.DeadLetter) -> str:
    subject = "/".join(filter(None, (dead_letter.workspace, dead_letter.operation))) or "-"
    return (
        f"{dead_letter.id}  {format_timestamp(dead_letter.last_seen)}  x{dead_letter.count}"
        f"  {dead_letter.code}  {subject}  {dead_letter.preview}"
    )


def _format_outcome(outcome: ReplayOutcome) -> str:
    if outcome.is_resolved:
        status = get_reply_status(outcome.reply)
        # A cancelled operation has the status `refused`, which would read as a failed replay.
        detail = outcome.reply.code if isinstance(outcome.reply, Refused) else status
        return f"{outcome.dead_letter_id}  {outcome.status} ({detail})"
    return f"{outcome.dead_letter_id}  {outcome.status} ({outcome.reason})  {outcome.message}"
