"""The `settleq` program: its commands, and how errors become messages and exit codes."""

import os
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.commands import (
    checkout,
    dead_letters,
    doctor,
    episodes,
    evidence,
    files,
    ledger,
    mcp,
    processes,
    reads,
    recovery,
    send,
    status,
    takeover,
)
from settleq.cli.output import print_error
from settleq.protocol.errors import SettleqError

_BROKEN_PIPE_EXIT_STATUS = 141
"""The status that a shell reports for a process that SIGPIPE killed."""

app = CommandGroup(help="Make each change of a fleet of agents happen exactly once.")
for command_module in (
    processes,
    mcp,
    status,
    doctor,
    reads,
    files,
    checkout,
    episodes,
    takeover,
    recovery,
    send,
    ledger,
    evidence,
):
    app.add_typer(command_module.app)
app.add_typer(dead_letters.app, name="dlq", rich_help_panel="Ledger")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"settleq {version('settleq')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    show_version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    try:
        try:
            app(prog_name="settleq")
        finally:
            sys.stdout.flush()
    except SettleqError as error:
        print_error(str(error))
        sys.exit(error.exit_status)
    except BrokenPipeError:
        # The interpreter flushes standard output again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_BROKEN_PIPE_EXIT_STATUS)
