"""`settleq recover`."""

from pathlib import Path
from typing import Annotated

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    REDIS_SETTINGS,
    TimeoutOption,
    WorkspaceArgument,
    create_client,
    get_default_actor,
    with_settings,
)
from settleq.cli.output import print_line, print_notice
from settleq.settings import Settings
lazy from settleq.admin import recovery

app = CommandGroup(section="Taking over")


@app.command("recover")
@with_settings(*REDIS_SETTINGS)
def recover_operation(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    operation_id: Annotated[
        str, typer.Argument(metavar="OPERATION", help="The id of the parked operation.")
    ],
    reason: Annotated[
        str,
        typer.Option("--reason", metavar="TEXT", help="How you know its outcome. It is recorded."),
    ],
    commit: Annotated[
        str | None,
        typer.Option("--commit", metavar="COMMIT", help="The commit that it made, if any."),
    ] = None,
    repository: Annotated[
        Path, typer.Option("--repo", metavar="DIR", help="The repository that has that commit.")
    ] = Path(),
    tree: Annotated[
        str | None,
        typer.Option("--tree", metavar="TREE", help="That commit's tree, if storage is not Git."),
    ] = None,
    actor: Annotated[
        str | None,
        typer.Option("--actor", metavar="NAME", help="Who attests to it. [default: user@host]"),
    ] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Settle a parked operation with the owner key.

    Give the commit that it made, or omit --commit to attest that it had no effect. It is safe to
    repeat.
    """
    settled = recovery.recover_operation(
        create_client(settings, timeout),
        workspace_id,
        operation_id,
        actor=actor or get_default_actor(),
        reason=reason,
        commit=commit,
        tree=tree,
        repository=repository,
    )
    if successor := settled.committed_successor:
        print_line(f"Recovered {operation_id} as revision {successor.revision}.")
    else:
        print_line(f"Recovered {operation_id} with no effect.")
    if settled.adopted:
        print_notice("It already had this outcome, so nothing new was recorded.")
