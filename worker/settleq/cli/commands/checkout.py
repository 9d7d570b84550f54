"""`settleq checkout` and `settleq submit`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.commands.files import (
    ActorOption,
    EpisodeOption,
    MessageOption,
    RevisionOption,
    create_workspace,
)
from settleq.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    REDIS_SETTINGS,
    JsonOption,
    OperationIdOption,
    TimeoutOption,
    WorkspaceArgument,
    with_settings,
)
from settleq.cli.output import (
    format_count,
    print_error,
    print_json,
    print_line,
    print_notice,
    show_progress,
)
from settleq.protocol.errors import ArgumentError, SetupError
from settleq.settings import Settings
lazy from settleq.checkout.discovery import find_checkout
lazy from settleq.checkout.service import follow_head, submit_changes, update_checkout
lazy from settleq.checkout.submit import SubmitOptions, SubmitResult
lazy from settleq.checkout.update import CheckoutResult

app = CommandGroup(section="Files")


@app.command("checkout")
@with_settings(*REDIS_SETTINGS)
def check_out_workspace(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A checkout, or the directory for a new one.")
    ],
    revision: RevisionOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep updating to the head, until Ctrl-C.")
    ] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """Create or update a Git working tree of a workspace.

    The head is merged into local changes. Exits 1 if a file has a conflict or was skipped.
    """
    if follow and revision:
        raise ArgumentError("--follow tracks the head, so it cannot be combined with --at.")
    workspace = create_workspace(settings, workspace_id, timeout)
    with _translate_os_errors():
        if follow:
            for result in follow_head(
                workspace, directory, lambda error: print_error(str(error)), show_progress
            ):
                _print_checkout_result(result, as_json)
                sys.stdout.flush()
        result = update_checkout(workspace, directory, revision, show_progress)
    _print_checkout_result(result, as_json)
    raise typer.Exit(1 if result.skipped else 0)


@app.command("submit")
@with_settings(*REDIS_SETTINGS)
def submit_checkout(
    settings: Settings,
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A checkout, or a directory in one.")
    ],
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Submit only these Git pathspecs, relative to DIR."),
    ] = None,
    message: MessageOption = None,
    actor: ActorOption = None,
    episode_id: EpisodeOption = None,
    operation_id: OperationIdOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the paths that would be sent.")
    ] = False,
    if_head: Annotated[
        bool, typer.Option("--if-head", help="Apply only on the head that is checked out.")
    ] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """Send a checkout's local changes as one commit.

    It sends what `git add --all` would stage, or nothing. Exits 1 if a change was not sent.
    """
    options = SubmitOptions(
        paths=paths or (),
        message=message,
        operation_id=operation_id,
        dry_run=dry_run,
        if_head=if_head,
    )
    with _translate_os_errors():
        _, workspace_id = find_checkout(directory)
        workspace = create_workspace(settings, workspace_id, timeout, actor, episode_id)
        result = submit_changes(workspace, directory, options, show_progress)
    _print_submit_result(result, as_json)
    raise typer.Exit(1 if result.unsent else 0)


def _print_checkout_result(result: CheckoutResult, as_json: bool) -> None:
    for path, reason in result.skipped.items():
        print_error(f"{path}: {reason}")
    if as_json:
        print_json(result)
    else:
        print_line(f"Revision {result.revision}: {format_count(result.updated, 'file')} updated.")


def _print_submit_result(result: SubmitResult, as_json: bool) -> None:
    for path, reason in result.unsent.items():
        print_error(f"{path} was not sent: {reason}")
    if as_json:
        print_json(result)
    elif result.change:
        print_line(result.change.commit)
    elif result.sent:
        for path in result.sent:
            print_line(path)
    else:
        print_notice("There is nothing to send.")


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError, TimeoutError:  # These are not errors of the file system.
        raise
    except OSError as error:
        raise SetupError(
            f"Cannot use {error.filename or 'the directory'}: {error.strerror}."
        ) from None
