"""The Typer subclasses that give every command conventional help and error hints.

Typer's own help shows Python types (`--json <bool>`), and loads Rich, which is slow to import.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, override

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption
lazy from typer._click import Context, HelpFormatter  # Only annotations use these.

from settleq.cli.hints import format_error
from settleq.protocol.errors import ArgumentError, SettleqError

type _Parameter = TyperArgument | TyperOption
type _HelpRow = tuple[str, str, str]
"""A section's heading, a term in that section, and the term's description."""


class CommandGroup(typer.Typer):
    """A set of commands, which the parent's help lists under the heading `section`."""

    def __init__(self, *, section: str | None = None, help: str | None = None) -> None:
        super().__init__(
            cls=_Group,
            help=help,
            add_completion=False,
            rich_markup_mode=None,
            # A pretty traceback would print local variables, which include keys.
            pretty_exceptions_enable=False,
        )
        self._section = section

    @override
    def command[F: Callable[..., Any]](
        self, name: str | None = None, **options: Any
    ) -> Callable[[F], F]:
        """Return a decorator that registers a function as the command `name`."""
        return super().command(name, cls=_Command, rich_help_panel=self._section, **options)


class _CommandError(SettleqError):
    """An error whose message has been translated for the command line."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class _Command(TyperCommand):
    @override
    def invoke(self, ctx: Context) -> Any:
        try:
            return super().invoke(ctx)
        except SettleqError as error:
            public_names = {
                parameter.name: _get_public_name(parameter)
                for parameter in _iter_parameters(self, ctx)
            }
            raise _CommandError(format_error(error, public_names), error.exit_status) from error

    @override
    def collect_usage_pieces(self, ctx: Context) -> list[str]:
        arguments = [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]
        return ["[OPTIONS]", *map(_format_argument_usage, arguments)]

    @override
    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        rows = list(map(_build_parameter_row, _iter_parameters(self, ctx)))
        _write_sections(formatter, sorted(rows, key=lambda row: row[0]))


class _Group(TyperGroup):
    @override
    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        if not args:  # Typer would print this on standard error, which a pager does not receive.
            print(ctx.get_help())
            raise typer.Exit(ArgumentError.exit_status)
        return super().parse_args(ctx, args)

    @override
    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        rows = list(map(_build_parameter_row, _iter_parameters(self, ctx)))
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            summary = inspect.cleandoc(command.help or "").partition("\n\n")[0]
            rows.append((heading, name, summary))
        _write_sections(formatter, rows)


def _iter_parameters(command: TyperCommand | TyperGroup, context: Context) -> Iterator[_Parameter]:
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperArgument | TyperOption):
            yield parameter


def _get_public_name(parameter: _Parameter) -> str:
    if isinstance(parameter, TyperOption):
        return parameter.opts[0]
    return parameter.metavar or parameter.name.upper()


def _format_argument_usage(argument: TyperArgument) -> str:
    name = _get_public_name(argument)
    usage = name if argument.required else f"[{name}]"
    return usage if argument.nargs == 1 else f"{usage}..."


def _build_parameter_row(parameter: _Parameter) -> _HelpRow:
    notes = []
    if parameter.default not in (None, False, ""):
        notes.append(f"default: {parameter.default}")
    if parameter.max is not None:
        notes.append(f"{parameter.min} to {parameter.max}")
    if isinstance(parameter, TyperOption):
        heading = parameter.rich_help_panel or "Options"
        term = ", ".join(sorted(parameter.opts, key=len))
        if not parameter.is_flag:
            term += f" {parameter.metavar or parameter.name.upper()}"
        if parameter.required:
            notes.append("required")
    else:
        heading, term = "Arguments", _get_public_name(parameter)
    description = parameter.help or ""
    return heading, term, f"{description} [{'; '.join(notes)}]" if notes else description


def _write_sections(formatter: HelpFormatter, rows: Iterable[_HelpRow]) -> None:
    sections: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for heading, term, description in rows:
        sections[heading].append((term, description))
    for heading, definitions in sections.items():
        with formatter.section(heading):
            formatter.write_dl(definitions)
