"""The commands that take a workspace over: `pause`, `unpause` and the four moves."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
lazy import signal

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    REDIS_SETTINGS,
    JsonOption,
    OperationIdOption,
    TimeoutOption,
    WorkspaceArgument,
    create_client,
    get_default_actor,
    with_options,
    with_settings,
)
from settleq.cli.output import print_json, print_line, print_notice
from settleq.protocol.errors import (
    AmbiguousSquashError,
    ArgumentError,
    MergeConflictError,
    RejectedError,
)
from settleq.protocol.path_quoting import encode_path
from settleq.settings import Settings
lazy from settleq.admin.recovery import force_unpause
lazy from settleq.client.sync_client import Client
lazy from settleq.owner.mover import Mover
lazy from settleq.protocol.replies import Moved, Unpaused

app = CommandGroup(section="Taking over")

TokenOption = Annotated[
    str | None,
    typer.Option("--token", metavar="TOKEN", help="The token of the pause that you hold."),
]


class MoveOptions:
    """The `Mover` and the options that every move takes."""

    def __init__(
        self,
        settings: Settings,
        workspace_id: WorkspaceArgument,
        *,
        repository: Annotated[
            Path | None,
            typer.Option(
                "--repo",
                metavar="DIR",
                help="The workspace's repository: by default the running owner's, or else the"
                " current directory.",
            ),
        ] = None,
        timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
        as_json: JsonOption = False,
    ) -> None:
        self.client = create_client(settings, timeout)
        self.workspace_id = workspace_id
        self.as_json = as_json
        if repository is None:
            owner = self.client.fetch_presence(workspace_id)
            repository = Path(owner.path) if owner and Path(owner.path).is_dir() else Path()
        self.mover = Mover(self.client, repository, workspace_id, actor=get_default_actor())


@app.command("pause")
@with_settings(*REDIS_SETTINGS)
def pause_workspace(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    pause_token: Annotated[
        str | None,
        typer.Option(
            "--token", metavar="TOKEN", help="A secret of your own, to make a retry idempotent."
        ),
    ] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Hold a workspace's reservation until `unpause`.

    It joins the wait queue and, once granted, prints the token that ends the pause.
    """
    with _release_pause_on_signal():
        client = create_client(settings, timeout)
        print_line(client.pause(workspace_id, token=pause_token, actor=get_default_actor()))
    print_notice(
        f"Workspace {workspace_id} is paused. End the pause with"
        f" `settleq unpause {workspace_id} TOKEN`."
    )


@app.command("unpause")
@with_settings(*REDIS_SETTINGS)
def unpause_workspace(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    pause_token: Annotated[
        str | None, typer.Argument(metavar="TOKEN", help="The token that `pause` printed.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Use the owner key instead of a lost token.")
    ] = False,
    operation_id: Annotated[
        str | None,
        typer.Option("--operation", metavar="ID", help="With --force, end only this pause."),
    ] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """End a pause.

    Repeating it with the same token or --operation never releases a later holder.
    """
    if force == (pause_token is not None):
        raise ArgumentError(
            "Give the token that `settleq pause` printed or, if it is lost, --force."
        )
    client = create_client(settings, timeout)
    if pause_token is None:
        reply = force_unpause(client, workspace_id, operation_id)
    else:
        reply = _unpause_with_token(client, workspace_id, pause_token)
    if reply is None:
        print_line(f"Workspace {workspace_id} is not paused.")
    else:
        print_line("That pause had already ended." if reply.adopted else "The pause has ended.")


@app.command("rewind")
@with_settings(*REDIS_SETTINGS)
@with_options(MoveOptions)
def rewind_workspace(
    options: MoveOptions,
    revision: Annotated[
        int, typer.Argument(metavar="REVISION", help="The revision whose tree to restore.")
    ],
    force: Annotated[
        bool, typer.Option("--force", help="Also revert what a later sync or rebase has merged.")
    ] = False,
    keep_merged: Annotated[
        bool,
        typer.Option("--keep-merged", help="Keep what a later sync or rebase has merged."),
    ] = False,
    token: TokenOption = None,
    operation_id: OperationIdOption = None,
) -> None:
    """Add a revision that restores an earlier one's tree.

    It never waits for the reservation, so pause the workspace first if agents are active.
    """
    with _print_conflicts(options):
        moved = options.mover.rewind(
            revision, force=force, keep_merged=keep_merged, token=token, operation=operation_id
        )
    _print_move(options, moved)


@app.command("undo")
@with_settings(*REDIS_SETTINGS)
@with_options(MoveOptions)
def undo_rewind(
    options: MoveOptions, token: TokenOption = None, operation_id: OperationIdOption = None
) -> None:
    """Revert the last rewind.

    It is refused after a later admission, sync or rebase.
    """
    _print_move(options, options.mover.undo(token=token, operation=operation_id))


@app.command("rebase")
@with_settings(*REDIS_SETTINGS)
@with_options(MoveOptions)
def rebase_workspace(
    options: MoveOptions,
    commit: Annotated[
        str, typer.Argument(metavar="COMMIT", help="The commit, branch or tag to move the head to.")
    ],
    force: Annotated[
        bool, typer.Option("--force", help="Proceed even if accepted commits are dropped.")
    ] = False,
    token: TokenOption = None,
    operation_id: OperationIdOption = None,
) -> None:
    """Start a new epoch on an external commit."""
    moved = options.mover.rebase(commit, force=force, token=token, operation=operation_id)
    _print_move(options, moved)


@app.command("sync")
@with_settings(*REDIS_SETTINGS)
@with_options(MoveOptions)
def sync_workspace(
    options: MoveOptions,
    ref: Annotated[str, typer.Argument(metavar="REF", help="The branch, tag or commit to merge.")],
    squashed: Annotated[
        int | None,
        typer.Option(
            "--squashed", metavar="REVISION", help="The last revision that REF has squashed."
        ),
    ] = None,
    not_squashed: Annotated[
        bool,
        typer.Option("--not-squashed", help="REF has squashed only what its trailers name."),
    ] = False,
    markers: Annotated[
        bool, typer.Option("--markers", help="Commit conflicts with Git's markers.")
    ] = False,
    token: TokenOption = None,
    operation_id: OperationIdOption = None,
) -> None:
    """Merge a branch into a workspace, as Git would.

    On a conflict, it changes nothing, prints the conflicting paths and hunks, and exits 1.
    """
    with _print_conflicts(options), _release_pause_on_signal():
        synced = options.mover.sync(
            ref,
            squashed=squashed,
            not_squashed=not_squashed,
            markers=markers,
            token=token,
            operation=operation_id,
        )
    conflicts, assumed_squash = (synced.conflicts, synced.assumed_squash) if synced else ((), None)
    _print_move(
        options, synced, conflicts=list(map(encode_path, conflicts)), assumed_squash=assumed_squash
    )
    if assumed_squash:
        print_notice(
            f"Git alone would conflict. {ref} has exactly the changes of revision"
            f" {assumed_squash}, so it was merged as a squash of them."
        )
    if not options.as_json:
        for path in conflicts:
            print_line(f"Unresolved: {path}")


@contextmanager
def _print_conflicts(options: MoveOptions) -> Iterator[None]:
    """Print a `MergeConflictError`: its paths for programs, and its hunks as notices."""
    try:
        yield
    except MergeConflictError as conflict:
        if options.as_json:
            revision = conflict.revision if isinstance(conflict, AmbiguousSquashError) else None
            paths = list(map(encode_path, conflict.paths))
            print_json({"moved": False, "conflicts": paths, "ambiguous_squash": revision})
        else:
            for path in conflict.paths:
                print_line(path)
        for line in conflict.details:
            print_notice(line.expandtabs())
        raise


def _unpause_with_token(client: Client, workspace_id: str, token: str) -> Unpaused:
    try:
        return client.unpause(workspace_id, token)
    except RejectedError as error:
        if error.code != "not_admitted":
            raise
        message = f"No pause with that token holds {workspace_id}. If it is lost, use --force."
        raise RejectedError(error.code, message) from None


def _print_move(options: MoveOptions, moved: Moved | None, **json_fields: object) -> None:
    """Print the head after `moved`, which is `None` if the head did not need to move."""
    client, workspace_id = options.client, options.workspace_id
    head = moved.head if moved else client.current(workspace_id).head
    owner = client.fetch_presence(workspace_id, revision=head.revision)
    if options.as_json:
        print_json({"head": head, "moved": moved is not None, **json_fields})
    else:
        prefix = "Now" if moved else "Already"
        print_line(f"{prefix} at revision {head.revision}, epoch {head.epoch}: {head.commit}")
    if moved and owner is None:
        print_notice("The branch will be updated once an owner runs.")
    elif moved and owner and owner.publish_error:
        print_notice(owner.publish_error)


@contextmanager
def _release_pause_on_signal() -> Iterator[None]:
    """Handle SIGTERM and SIGHUP like Ctrl-C, so that the client ends the pause that it requested.

    The client adds a note to the exception, with the pause's token if it could not be ended.
    """
    previous_handlers = {
        signal_number: signal.signal(signal_number, signal.default_int_handler)
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):
            print_notice(note)
        raise
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
