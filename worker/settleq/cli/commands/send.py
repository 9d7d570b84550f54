"""`settleq send`."""

import io
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.inputs import get_source_name, open_source
from settleq.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    REDIS_SETTINGS,
    TimeoutOption,
    create_client,
    with_settings,
)
from settleq.cli.output import print_error, print_json, show_progress
from settleq.internal.batching import iter_batches
from settleq.protocol.errors import ArgumentError
from settleq.settings import Settings
lazy from settleq.cli.command_file import SourceCommand, read_commands
lazy from settleq.protocol.replies import Rejected

app = CommandGroup(section="Ledger")

_BATCH_SIZE = 1024


@app.command("send")
@with_settings(*REDIS_SETTINGS)
def send_commands(
    settings: Settings,
    source: Annotated[
        str,
        typer.Argument(metavar="FILE", help="A JSON or JSON Lines file, or - for standard input."),
    ],
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Send protocol commands, and print one reply per line.

    The commands of each workspace apply in the file's order. Exits 1 if any is rejected.
    """
    source_name = get_source_name(source)
    is_empty, has_rejection = True, False
    with create_client(settings, timeout) as client, show_progress("Sending") as advance_progress:
        commands = _iter_source_commands(source)
        for batch in iter_batches(commands, lambda command: len(command.text), _BATCH_SIZE):
            is_empty = False
            replies = client.send_many([command.text for command in batch], validate=False)
            for command, reply in zip(batch, replies, strict=True):
                print_json(reply)
                if isinstance(reply, Rejected):
                    has_rejection = True
                    print_error(
                        f"{source_name}, line {command.line_number}: {reply.code}: {reply.message}"
                    )
            sys.stdout.flush()
            advance_progress(len(batch))
    if is_empty:
        print_error(f"{source_name} contains no commands, so nothing was sent.")
    raise typer.Exit(1 if has_rejection else 0)


def _iter_source_commands(source: str) -> Iterator[SourceCommand]:
    with open_source(source) as file:
        try:
            yield from read_commands(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"))
        except ArgumentError as error:
            raise ArgumentError(f"{get_source_name(source)}, {error}") from None
