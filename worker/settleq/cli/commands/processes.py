"""The commands that run processes: `up`, `owner`, `worker` and `demo`."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import (
    DATABASE_SETTINGS,
    REDIS_SETTINGS,
    create_client,
    with_settings,
)
from settleq.cli.output import print_notice
from settleq.cli.signals import create_stop_event
from settleq.internal.batching import DEFAULT_BATCH_SIZE
from settleq.protocol.deliveries import MAX_BATCH_SIZE
from settleq.protocol.errors import ArgumentError, UnavailableError
from settleq.settings import Settings
lazy from settleq.cli.logging_setup import configure_logging
lazy from settleq.demo import runner
lazy from settleq.git.repository import Repository
lazy from settleq.local_stack import LocalStack, StartupStoppedError
lazy from settleq.owner.service import serve_workspace
lazy from settleq.worker.pool import WorkerOptions, run_workers

app = CommandGroup(section="Running")

_SUPERVISION_INTERVAL_SECONDS = 0.5
_OWNER_CHECK_TIMEOUT_SECONDS = 5


@app.command("up")
@with_settings("queue")
def run_local_stack(
    settings: Settings,
    repositories: Annotated[
        list[Path] | None, typer.Argument(metavar="REPO", help="The Git repositories to serve.")
    ] = None,
) -> None:
    """Run the local stack, until Ctrl-C.

    It has a private Redis, a SQLite ledger, a worker, and an owner for each repository.
    """
    stop_event = create_stop_event()
    configure_logging(human_readable=True)
    paths_by_workspace = _assign_workspace_ids(repositories or [])
    stack = LocalStack(
        settings.home.path, queue=settings.queue, stop=stop_event, on_warning=print_notice
    )
    with suppress(StartupStoppedError), stack:
        for workspace_id, path in paths_by_workspace.items():
            # An owner that is standing by or waiting for its disk says so, and may wait for long.
            stack.serve(path, workspace_id, timeout=math.inf)
            print_notice(
                f"Workspace {workspace_id} is {path}, on the branch settleq/{workspace_id}."
            )
        for variable in ("SETTLEQ_REDIS_URL", "SETTLEQ_DATABASE_URL"):
            if os.environ.get(variable) not in (None, stack.environment[variable]):
                print_notice(
                    f"{variable} is set, so commands in this shell will not use this stack."
                    " Unset it."
                )
        print(f"settleq is ready in {stack.home.path}. Ctrl-C stops it.", flush=True)
        while not stop_event.wait(_SUPERVISION_INTERVAL_SECONDS):
            stack.restart_exited_processes()
            stack.report_new_warnings()


@app.command("owner")
@with_settings(*REDIS_SETTINGS)
def run_owner(
    settings: Settings,
    repository: Annotated[
        Path, typer.Argument(metavar="REPO", help="The Git repository to serve.")
    ],
    workspace_id: Annotated[
        str | None,
        typer.Option(
            "--workspace",
            metavar="NAME",
            help="The workspace's id, by default the name of the repository's directory.",
        ),
    ] = None,
    check_only: Annotated[
        bool, typer.Option("--check", help="Only check for a running owner. Exit 3 if none runs.")
    ] = False,
) -> None:
    """Serve a Git repository as a workspace.

    The owner turns admitted edits into commits on the branch settleq/NAME.
    """
    if check_only:
        workspace_id = workspace_id or Repository(repository).get_default_workspace_id()
        client = create_client(settings, _OWNER_CHECK_TIMEOUT_SECONDS)
        if client.fetch_presence(workspace_id) is None:
            raise UnavailableError(f"No owner is serving workspace {workspace_id}.")
        return
    configure_logging()
    serve_workspace(settings, repository, workspace_id, create_stop_event())


@app.command("worker")
@with_settings(*REDIS_SETTINGS, *DATABASE_SETTINGS)
def run_worker(
    settings: Settings,
    batch_size: Annotated[
        int,
        typer.Option(
            "--batch",
            min=1,
            max=MAX_BATCH_SIZE,
            metavar="N",
            help="The maximum number of commands in one transaction.",
        ),
    ] = DEFAULT_BATCH_SIZE,
    burst: Annotated[bool, typer.Option("--burst", help="Exit once the queue is empty.")] = False,
    process_count: Annotated[
        int,
        typer.Option(
            "--processes", min=1, max=256, metavar="N", help="The number of worker processes."
        ),
    ] = 1,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            "--metrics-port",
            min=1,
            max=65000,
            metavar="PORT",
            help="Serve metrics and health checks on this port.",
        ),
    ] = None,
    metrics_host: Annotated[
        str, typer.Option("--metrics-host", metavar="HOST", help="The address to serve them on.")
    ] = "127.0.0.1",
) -> None:
    """Apply commands from the queue to the ledger.

    On SIGTERM, it finishes the current batch and exits.
    """
    configure_logging()
    metrics_address = (metrics_host, metrics_port) if metrics_port else None
    run_workers(settings, WorkerOptions(batch_size, burst, metrics_address), process_count)


@app.command("demo")
def run_demo() -> None:
    """Check the guarantees against real processes.

    It runs concurrent producers and workers in a temporary stack. Exits 1 if a check fails.
    """
    raise typer.Exit(0 if runner.run_demo() else 1)


def _assign_workspace_ids(paths: list[Path]) -> dict[str, Path]:
    paths_by_workspace: dict[str, Path] = {}
    for path in paths:
        repository = Repository(path)
        workspace_id = repository.get_default_workspace_id()
        if paths_by_workspace.setdefault(workspace_id, repository.path) != repository.path:
            raise ArgumentError(
                f"Two repositories would be the workspace {workspace_id}. Omit one, and serve it"
                " with `settleq owner REPO --workspace NAME`."
            )
    return paths_by_workspace
