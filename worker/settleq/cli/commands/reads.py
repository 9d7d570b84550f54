"""The commands that read, list and search a workspace's files."""

import sys
from base64 import b64encode
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated

import msgspec
import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.commands.files import PathArgument, RevisionOption, create_workspace
from settleq.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    REDIS_SETTINGS,
    JsonOption,
    TimeoutOption,
    WorkspaceArgument,
    with_settings,
)
from settleq.cli.output import escape_control_characters, print_json, print_line, print_notice
from settleq.protocol.errors import NoEffectCode, NoEffectError, WorkspaceError
from settleq.protocol.file_text import decode_file, escape_undecodable
from settleq.protocol.paths import normalize_entry_path
from settleq.protocol.text import quote_truncated
from settleq.settings import Settings
lazy from settleq.client import search_output
lazy from settleq.client.sync_client import Workspace
lazy from settleq.protocol.reads import MAX_FILE_BYTES, FileRange

app = CommandGroup(section="Files")


@app.command("read")
@with_settings(*REDIS_SETTINGS)
def read_file(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    path: PathArgument,
    revision: RevisionOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """Print a file, or the target of a symlink.

    A pipe gets the exact bytes. With --json, the output includes the blob id, and has "base64"
    in place of "text" unless the file is UTF-8 text of at most 8 MiB.
    """
    workspace = create_workspace(settings, workspace_id, timeout)
    path = normalize_entry_path(path)
    try:
        file = workspace.read(path, revision=revision)
    except NoEffectError as error:
        if error.code not in ("not_text", "too_large"):
            raise
        ranges = _iter_ranges(workspace, path, revision)
        if as_json:
            _print_ranges_as_json(ranges)
        else:
            _print_content(path, (part.data for part in ranges))
        return
    if as_json:
        print_json(file)
        return
    if file.symlink:
        print_notice(f"{path} is a symlink. The output is its target.")
    _print_content(path, [file.text.encode()])


@app.command("list")
@with_settings(*REDIS_SETTINGS)
def list_files(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            callback=normalize_entry_path,
            help="The directory to list, by default the root.",
        ),
    ] = "",
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", help="List the files of all subdirectories too.")
    ] = False,
    revision: RevisionOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """List a directory.

    Its tree id, which deleting it needs, is printed on standard error.
    """
    workspace = create_workspace(settings, workspace_id, timeout)
    listing = workspace.list(path, recursive=recursive, revision=revision)
    for entry in listing.entries:
        if as_json:
            print_json(entry)
        else:
            print_line(f"{entry.id}  {entry.kind:<10}  {entry.path}")
    if path and listing.tree:
        print_notice(f"To delete this directory, pass --expect {listing.tree}")


@app.command("glob")
@with_settings(*REDIS_SETTINGS)
def find_files(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    pattern: Annotated[
        str, typer.Argument(metavar="PATTERN", help="A quoted glob, such as 'src/**/*.py'.")
    ],
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            callback=normalize_entry_path,
            help="The directory that PATTERN starts from, by default the root.",
        ),
    ] = "",
    revision: RevisionOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """Print the paths that match a glob."""
    workspace = create_workspace(settings, workspace_id, timeout)
    entries = workspace.glob(pattern, path, revision=revision).entries
    for entry in entries:
        if as_json:
            print_json(entry)
        else:
            print_line(search_output.format_entry(entry))
    if not entries:
        print_notice(search_output.format_empty_glob_notice(pattern))


@app.command("grep")
@with_settings(*REDIS_SETTINGS)
def search_files(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    pattern: Annotated[
        str, typer.Argument(metavar="PATTERN", help="A regular expression, in RE2 syntax.")
    ],
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            callback=normalize_entry_path,
            help="Search only this file or directory.",
        ),
    ] = "",
    ignore_case: Annotated[
        bool, typer.Option("--ignore-case", "-i", help="Match case-insensitively.")
    ] = False,
    glob: Annotated[
        str | None,
        typer.Option(
            "--glob",
            metavar="GLOB",
            help="Search only the files that match, such as '*.py'. A leading ! excludes them.",
        ),
    ] = None,
    context: Annotated[
        int,
        typer.Option(
            "--context", "-C", metavar="N", help="Print this many lines around each match."
        ),
    ] = 0,
    files_only: Annotated[
        bool, typer.Option("--files-only", "-l", help="Print only the paths of matching files.")
    ] = False,
    revision: RevisionOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """Print the lines that match a pattern.

    Whatever was skipped or truncated is reported on standard error.
    """
    result = create_workspace(settings, workspace_id, timeout).grep(
        pattern,
        path,
        ignore_case=ignore_case,
        glob=glob,
        context=context,
        files_only=files_only,
        revision=revision,
    )
    if as_json:
        for match in result.matches:
            print_json(match)
    else:
        for line in search_output.iter_grep_lines(result, files_only=files_only):
            print("\t".join(map(escape_control_characters, line.split("\t"))))
    for notice in search_output.iter_grep_notices(result, pattern, files_only=files_only):
        print_notice(notice)


def _iter_ranges(workspace: Workspace, path: str, revision: int | None) -> Iterator[FileRange]:
    part = workspace.read_range(path, revision=revision)
    yield part
    while (offset := part.offset + len(part.data)) < part.size:
        part = workspace.read_range(path, offset=offset, revision=part.head.revision)
        yield part


def _print_ranges_as_json(ranges: Iterator[FileRange]) -> None:
    """Print one object, with the `base64` of all `ranges`, without holding them."""
    first = next(ranges)
    names = "head", "path", "blob", "executable", "symlink", "size"
    fields = msgspec.json.encode({name: getattr(first, name) for name in names}).decode()
    sys.stdout.write(f'{escape_control_characters(fields).removesuffix("}")},"base64":"')
    sys.stdout.writelines(b64encode(part.data).decode() for part in chain([first], ranges))
    sys.stdout.write('"}\n')


def _print_content(path: str, pieces: Iterable[bytes]) -> None:
    """Write the exact `pieces` of the file at `path` to a pipe, or its text to a terminal."""
    if not sys.stdout.isatty():
        sys.stdout.buffer.writelines(pieces)
        return
    data = b""
    for piece in pieces:
        data += piece
        if len(data) > MAX_FILE_BYTES:
            raise _build_terminal_error("too_large", f"{quote_truncated(path)} is too large")
    content = decode_file(data)
    if content is None:
        raise _build_terminal_error("not_text", f"{quote_truncated(path)} is binary, and unsafe")
    text = escape_undecodable(content.text)
    for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        print_line(line.expandtabs())
    if text != content.text:
        print_notice(r"Bytes that are not UTF-8 are shown as \xNN.")


def _build_terminal_error(code: NoEffectCode, reason: str) -> WorkspaceError:
    return WorkspaceError(code, f"{reason} to print on a terminal. Redirect the output to a file.")
