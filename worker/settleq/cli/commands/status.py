"""`settleq status`."""

import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import DATABASE_SETTINGS, REDIS_SETTINGS, JsonOption, with_settings
from settleq.cli.output import format_count, print_json, print_line
from settleq.protocol.errors import UnavailableError
from settleq.settings import Settings
lazy from settleq.admin.status import (
    OperationSummary,
    QueueReport,
    StatusReport,
    WorkspaceReport,
    fetch_status,
)

app = CommandGroup(section="Running")

_WATCH_INTERVAL_SECONDS = 1
_CLEAR_SCREEN = "\x1b[H\x1b[J"


@app.command("status")
@with_settings(*REDIS_SETTINGS, *DATABASE_SETTINGS)
def show_status(
    settings: Settings,
    workspace_id: Annotated[
        str | None,
        typer.Argument(
            metavar="WORKSPACE", help="Show only this workspace, with more of its waiters."
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the queue, the workspaces, who holds and who waits, and what blocks them.

    Exits 3 if Redis or the database is unreachable.
    """
    while True:
        report = fetch_status(settings, workspace_id)
        if as_json:
            print_json(report)
        else:
            if watch and sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="")
            for line in _iter_report_lines(report):
                print_line(line)
        if not watch:
            raise typer.Exit(UnavailableError.exit_status if report.outages else 0)
        sys.stdout.flush()
        time.sleep(_WATCH_INTERVAL_SECONDS)


def _iter_report_lines(report: StatusReport) -> Iterator[str]:
    yield from report.outages
    if report.queue:
        yield _format_queue(report.queue)
        if report.queue.problem:
            yield f"  ! {report.queue.problem}"
    for workspace in report.workspaces:
        yield _format_workspace(workspace)
        if workspace.problem:
            yield f"  ! {workspace.problem}"
        yield from _iter_operation_lines(workspace)
    if counts := report.dead_letter_counts:
        yield "Dead letters: " + ", ".join(f"{count:,} {code}" for code, count in counts.items())


def _format_queue(queue: QueueReport) -> str:
    age = f", the oldest for {queue.age_seconds:.1f} s" if queue.age_seconds else ""
    workers = format_count(queue.workers, "worker")
    return f"Queue {queue.name}: {queue.depth:,} waiting{age}; {workers}"


def _format_workspace(workspace: WorkspaceReport) -> str:
    parts = []
    if head := workspace.head:
        parts.append(f"revision {head.revision} {head.commit[:12]}")
        if workspace.holder:
            parts.append(f"held by {workspace.holder} for {workspace.held_seconds:.1f} s")
        else:
            parts.append("free")
        parts.append(f"{workspace.waiting_count:,} in the wait queue")
    match workspace.owner_state:
        case "running":
            parts.append(f"served from {workspace.repository_path}")
        case "stopped":
            parts.append("no Git owner")
        case "own_storage":
            parts.append("own storage")
        case "unknown":
            parts.append("owner not checked")
    return f"{workspace.workspace_id}: {', '.join(parts)}"


def _iter_operation_lines(workspace: WorkspaceReport) -> Iterator[str]:
    if workspace.held_by:
        yield f"  holding  {_format_operation(workspace.held_by)}"
    for waiter in workspace.waiters:
        yield f"  waiting  {_format_operation(waiter)}"
    if omitted_count := workspace.waiting_count - len(workspace.waiters):
        yield f"  waiting  {format_count(omitted_count, 'more operation')}"


def _format_operation(operation: OperationSummary) -> str:
    # The actor is free text, so it comes last, where it cannot imitate another column.
    text = f"{operation.seconds:7.1f} s  {operation.kind:<5}  {operation.operation_id}"
    if operation.actor_unavailable:
        return f"{text}  (its input cannot be read: {operation.actor_unavailable})"
    return f"{text}  by {operation.actor}" if operation.actor else text
