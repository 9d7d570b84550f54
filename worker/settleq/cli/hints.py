"""Translating library errors, which name Python parameters, into terms of the command line."""

import re
from collections.abc import Mapping

from settleq.protocol.errors import (
    ArgumentError,
    NoEffectError,
    RefusedError,
    SettleqError,
    TimedOutError,
)

_QUOTED_PARAMETER = re.compile(r"`(\w+)`")


def format_error(error: SettleqError, public_names: Mapping[str, str]) -> str:
    """Return the message of `error`, with the option or argument that corrects it.

    `public_names` maps each Python parameter of the failed command to its option or metavar. The
    parameters of a command are named after those of the library function that it calls.
    """
    message = str(error)
    parameter = error.parameter if isinstance(error, ArgumentError) else None
    if parameter is not None or isinstance(error, RefusedError | NoEffectError | TimedOutError):
        message = _QUOTED_PARAMETER.sub(
            lambda match: _find_public_name(match[1], public_names) or match[0], message
        )
    public_name = parameter and _find_public_name(parameter, public_names)
    # A message about an argument already quotes its value, which identifies it.
    if public_name and public_name.startswith("-") and public_name not in message:
        return f"{message} (See {public_name}.)"
    return message


def _find_public_name(parameter: str, public_names: Mapping[str, str]) -> str | None:
    # The client API says `workspace` and `operation` where the rest says `workspace_id`.
    return public_names.get(parameter) or public_names.get(f"{parameter}_id")
