"""Describing what users' programs depend on, as a set of strings that a release can record.

This module uses only public entry points, so it also runs against a released commit.
"""

import asyncio
import inspect
import json
import os
import sys

import mcp
import typer.main

import settleq
from settleq.cli.main import app

_JSON_COMMANDS = [
    "episode open app run --provider p --session s --task t --worker w",
    "edit app a.txt old new --operation edit --episode run",
    "read app a.txt",
    "list app",
    "grep app new",
    "checkout app checkout",
    "submit checkout",
    "rewind app 1",
    "episode close app run",
    "episodes app",
    "machine",
    "status",
    "doctor",
    "log app",
    "inspect app edit",
    "dlq list",
    "dlq show --code malformed",
    "dlq replay --all --dry-run",
]


def describe_python_api(names):
    """Yield the signature of each of `names` in `settleq`, and of each of their public methods."""
    for name in names:
        value = getattr(settleq, name)
        yield f"python {name}"
        members = inspect.getmembers(value) if inspect.isclass(value) else ()
        functions = {f"{name}.{key}": member for key, member in members if key[0] != "_"}
        for label, function in {name: value, **functions}.items():
            if inspect.isdatadescriptor(function):
                yield f"python {label}"
            elif getattr(function, "__module__", "").startswith("settleq"):
                yield from _describe_parameters(f"python {label}", function)


def describe_command_line(command=None, path="settleq"):
    """Yield each command's arguments and options, with their defaults."""
    command = command or typer.main.get_command(app)
    yield path
    arguments = [param for param in command.params if param.param_type_name == "argument"]
    for index, argument in enumerate(arguments):
        yield f"{path} argument {index} nargs={argument.nargs} required={argument.required}"
    for option in (param for param in command.params if param.param_type_name == "option"):
        for flag in option.opts:
            yield f"{path} {flag} is_flag={option.is_flag} default={option.default}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command_line(subcommand, f"{path} {name}")


def describe_json_output(run_cli):
    """Yield the keys that each `--json` command prints.

    The workspace `app` must be served, with a file `a.txt` that holds "old".
    """
    with settleq.Client() as client:
        client.send_many(['{"type": "admit", "workspace": "app"}'], validate=False)
    for command in _JSON_COMMANDS:
        output = run_cli(*command.split(), "--json").stdout
        assert output, command
        for line in output.splitlines():
            yield from (f"{command} --json {key}" for key in _iter_keys(json.loads(line)))


def describe_mcp_tools():
    """Return each MCP tool's parameters, with their types and defaults."""

    async def list_tools():
        server = mcp.StdioServerParameters(
            command=sys.executable, args=["-m", "settleq", "mcp", "app"], env=dict(os.environ)
        )
        async with mcp.Client(server) as client:
            return (await client.list_tools()).tools

    return [
        f"mcp {tool.name} {name} type={schema.get('type')} default={schema.get('default')}"
        for tool in asyncio.run(list_tools())
        for name, schema in tool.input_schema["properties"].items()
    ]


def _describe_parameters(label, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception class that inherits its constructor has no signature.
        return
    for index, parameter in enumerate(parameters):
        if parameter.name != "self":
            position = "keyword" if parameter.kind >= parameter.KEYWORD_ONLY else index
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{label} {position} {parameter.name}{default}"


def _iter_keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _iter_keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from _iter_keys(item, f"{prefix}{key}.")
