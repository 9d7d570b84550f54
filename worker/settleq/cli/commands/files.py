"""The commands that change a workspace's files."""

from typing import Annotated

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.inputs import read_content, read_edits, read_patch
from settleq.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    REDIS_SETTINGS,
    JsonOption,
    OperationIdOption,
    TimeoutOption,
    WorkspaceArgument,
    create_client,
    with_options,
    with_settings,
)
from settleq.cli.output import print_json, print_line, print_notice
from settleq.protocol.episodes import EpisodeId
from settleq.protocol.paths import normalize_entry_path, normalize_path, normalize_rename_paths
from settleq.settings import Settings
lazy from settleq.client.changes import Change, ChangeOptions
lazy from settleq.client.sync_client import Workspace

app = CommandGroup(section="Files")

PathArgument = Annotated[
    str,
    typer.Argument(
        metavar="PATH", callback=normalize_path, help="The path from the repository's root."
    ),
]
SourceArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="The local file to read, or - for standard input.")
]
ExpectOption = Annotated[
    str | None,
    typer.Option(
        "--expect",
        metavar="BLOB",
        help='The expected object id, from `list` or `read --json`, or "absent" or "any".'
        " MODE:ID also requires a mode, such as 100644.",
    ),
]
RevisionOption = Annotated[
    int | None,
    typer.Option("--at", min=1, metavar="REVISION", help="Use this revision instead of the head."),
]
MessageOption = Annotated[
    str | None, typer.Option("--message", "-m", metavar="TEXT", help="The commit message.")
]
ActorOption = Annotated[
    str | None, typer.Option("--actor", metavar="NAME", help="The commit's author.")
]
EpisodeOption = Annotated[
    str | None, typer.Option("--episode", metavar="ID", help="The episode that makes the change.")
]


class EditOptions:
    """The workspace and the options that every command which changes files takes."""

    def __init__(
        self,
        settings: Settings,
        workspace_id: WorkspaceArgument,
        *,
        message: MessageOption = None,
        actor: ActorOption = None,
        episode_id: EpisodeOption = None,
        operation_id: OperationIdOption = None,
        timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
        as_json: JsonOption = False,
    ) -> None:
        self.workspace = create_workspace(settings, workspace_id, timeout, actor, episode_id)
        self.change_options: ChangeOptions = {"message": message, "operation": operation_id}
        self.as_json = as_json


def create_workspace(
    settings: Settings,
    workspace_id: str,
    timeout: float,
    actor: str | None = None,
    episode_id: str | None = None,
) -> Workspace:
    """Return a client for the files of `workspace_id`, which commits as `actor` in `episode_id`."""
    return Workspace(
        workspace_id,
        create_client(settings, timeout),
        actor=actor,
        episode=None if episode_id is None else EpisodeId(episode_id),
    )


@app.command("write")
@with_settings(*REDIS_SETTINGS)
@with_options(EditOptions)
def write_file(
    options: EditOptions,
    path: PathArgument,
    source: SourceArgument = "-",
    expect: ExpectOption = None,
) -> None:
    """Create or replace PATH with the bytes of the local FILE, up to 100 MiB.

    Replacing an existing file needs --expect.
    """
    content = read_content(source)
    change = options.workspace.write(path, content, expect=expect, **options.change_options)
    _print_change(change, options.as_json)


@app.command("edit")
@with_settings(*REDIS_SETTINGS)
@with_options(EditOptions)
def edit_file(
    options: EditOptions,
    path: PathArgument,
    old_string: Annotated[str, typer.Argument(metavar="OLD", help="The exact text to replace.")],
    new_string: Annotated[str, typer.Argument(metavar="NEW", help="The replacement text.")],
    replace_all: Annotated[
        bool, typer.Option("--all", "--replace-all", help="Replace every occurrence.")
    ] = False,
    expect: ExpectOption = None,
) -> None:
    """Replace the only occurrence of OLD in a file with NEW.

    If either starts with -, put -- before them.
    """
    change = options.workspace.edit(
        path,
        old_string,
        new_string,
        replace_all=replace_all,
        expect=expect,
        **options.change_options,
    )
    _print_change(change, options.as_json)


@app.command("multi-edit")
@with_settings(*REDIS_SETTINGS)
@with_options(EditOptions)
def edit_files(options: EditOptions, source: SourceArgument = "-") -> None:
    """Make several edits in one commit, from a JSON array.

    Each item has "path", "old_string" and "new_string", and may have "replace_all" and "expect". If
    one edit fails, none is applied.
    """
    change = options.workspace.multi_edit(read_edits(source), **options.change_options)
    _print_change(change, options.as_json)


@app.command("patch")
@with_settings(*REDIS_SETTINGS)
@with_options(EditOptions)
def patch_files(options: EditOptions, source: SourceArgument = "-") -> None:
    """Change several files in one commit, from a JSON array.

    Each item has "path" and one of "content" (null deletes), "base64", "symlink" (its target) and
    "submodule" (its commit). It may have "expect" and "executable".
    """
    change = options.workspace.patch(read_patch(source), **options.change_options)
    _print_change(change, options.as_json)


@app.command("delete")
@with_settings(*REDIS_SETTINGS)
@with_options(EditOptions)
def delete_entry(options: EditOptions, path: PathArgument, expect: ExpectOption = None) -> None:
    """Delete a file or a directory.

    It needs --expect.
    """
    path = normalize_entry_path(path)
    change = options.workspace.delete(path, expect=expect, **options.change_options)
    _print_change(change, options.as_json)


@app.command("rename")
@with_settings(*REDIS_SETTINGS)
@with_options(EditOptions)
def rename_entry(
    options: EditOptions,
    path: PathArgument,
    new_path: Annotated[
        str, typer.Argument(metavar="TO", help="The new path, which must not exist.")
    ],
    expect: ExpectOption = None,
) -> None:
    """Move a file or a directory to a new path."""
    path, new_path = normalize_rename_paths(path, new_path)
    change = options.workspace.rename(path, new_path, expect=expect, **options.change_options)
    _print_change(change, options.as_json)


def _print_change(change: Change, as_json: bool) -> None:
    if as_json:
        print_json(change)
        return
    print_line(change.commit)
    if not change.changed:
        print_notice("Nothing needed changing.")
