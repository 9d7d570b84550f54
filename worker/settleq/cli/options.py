"""The arguments and options that several commands share, and the decorators that add them."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any, Literal
lazy import getpass
lazy import socket

import typer

from settleq.protocol.errors import ArgumentError
from settleq.settings import Settings
lazy from settleq.client.sync_client import Client

type CommandFunction = Callable[..., None]
type CommandDecorator = Callable[[CommandFunction], CommandFunction]
type SettingName = Literal["redis_url", "database_url", "queue", "home"]

DEFAULT_TIMEOUT_SECONDS = 30
REDIS_SETTINGS: tuple[SettingName, ...] = ("redis_url", "queue")
DATABASE_SETTINGS: tuple[SettingName, ...] = ("database_url",)

# Typer does not see through a `type` statement, so these are plain assignments.
WorkspaceArgument = Annotated[str, typer.Argument(metavar="WORKSPACE", help="The workspace's id.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
TimeoutOption = Annotated[
    float, typer.Option("--timeout", metavar="SECONDS", help="How long to wait for a reply.")
]
OperationIdOption = Annotated[
    str | None,
    typer.Option("--operation", metavar="ID", help="An operation id, to make a retry idempotent."),
]

_SETTING_HELP = frozendict(
    {
        "redis_url": ("URL", "The Redis server."),
        "database_url": ("URL", "The ledger's database."),
        "queue": ("NAME", "The queue's name."),
        "home": ("DIR", "The local stack's directory."),
    }
)
"""The metavar and the description of each setting."""
_DURATION = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhdw])")
_SECONDS_PER_UNIT = frozendict(s=1, m=60, h=3600, d=86400, w=604800)


def with_options(
    factory: Callable[..., object], parameters: Sequence[Parameter] | None = None
) -> CommandDecorator:
    """Replace a command's first parameter with `parameters`, by default those of `factory`.

    When the command runs, `factory` builds that first argument from their values.
    """
    if parameters is None:
        parameters = list(inspect.signature(factory).parameters.values())

    def decorate_command(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def run_command(*factory_arguments: object, **options: Any) -> None:
            factory_options = {
                parameter.name: options.pop(parameter.name)
                for parameter in parameters
                if parameter.name in options
            }
            command(factory(*factory_arguments, **factory_options), **options)

        command_parameters = list(inspect.signature(command).parameters.values())[1:]
        merged = sorted([*parameters, *command_parameters], key=lambda parameter: parameter.kind)
        run_command.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in merged}
        return run_command

    return decorate_command


def with_settings(*setting_names: SettingName) -> CommandDecorator:
    """Give a command an option for `home` and each of `setting_names`, and pass it `Settings`."""
    parameters = []
    for name in (*setting_names, "home"):
        metavar, description = _SETTING_HELP[name]
        option = typer.Option(
            metavar=metavar,
            help=f"{description} Overrides SETTLEQ_{name.upper()}.",
            rich_help_panel="Settings",
        )
        annotation = Annotated[str | None, option]
        parameters.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    return with_options(Settings, parameters)


def build_duration_option(name: str, help: str) -> Any:
    """Return the option `name`, whose value is a duration that is converted to seconds."""
    return typer.Option(
        name, parser=parse_duration, metavar="DURATION", help=f"{help} Units: s, m, h, d, w."
    )


def parse_duration(text: str) -> float:
    """Convert `text`, such as `90s` or `30d`, to seconds, or raise `typer.BadParameter`.

    A number without a unit is ambiguous, so it is rejected.
    """
    match = _DURATION.fullmatch(text.strip())
    if not match:
        raise typer.BadParameter("expected a number and a unit, such as 90s, 15m, 12h or 30d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def create_client(settings: Settings, timeout: float) -> Client:
    """Return a client for `settings` that waits up to `timeout` seconds for a reply."""
    return Client.from_settings(settings, timeout)


def confirm_action(question: str) -> None:
    """Ask `question`, and exit with status 1 unless the answer is yes.

    Raises `ArgumentError` if standard input ends without an answer.
    """
    try:
        is_confirmed = typer.confirm(question, err=True)
    except typer.Abort:
        raise ArgumentError("Nothing was changed. To skip the confirmation, add --yes.") from None
    if not is_confirmed:
        raise typer.Exit(1)


def get_default_actor() -> str:
    """Return `user@host` for the current process."""
    try:
        user = getpass.getuser()
    except KeyError, OSError:  # A container's user often has no name.
        user = f"uid-{os.getuid()}"
    return f"{user}@{socket.gethostname()}"
