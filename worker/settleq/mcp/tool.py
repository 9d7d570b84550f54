"""An MCP tool, defined by a coroutine function.

The function's docstring is the tool's description, and its signature gives the schemas.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any

import msgspec
from mcp import types

from settleq.protocol.errors import ArgumentError
from settleq.protocol.text import quote_truncated

MAX_OUTPUT_BYTES = 60_000
"""The limit on the UTF-8 size of a reply's text."""

FilePath = Annotated[str, msgspec.Meta(description="The path from the repository's root")]


class StructuredReply(msgspec.Struct, frozen=True):
    """A reply with fields for programs. It includes `text`, since some clients show only these."""

    text: str


class McpTool:
    """The tool that calls `function`, which returns text or a `StructuredReply`."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Awaitable[str | StructuredReply]],
        *,
        title: str,
        read_only: bool = False,
        destructive: bool = False,
    ) -> None:
        signature = inspect.signature(function)
        self._function = function
        self._arguments_type = msgspec.defstruct(
            name,
            [_build_field(parameter) for parameter in signature.parameters.values()],
            kw_only=True,
        )
        reply_type = signature.return_annotation
        self.definition = types.Tool(
            name=name,
            title=title,
            description=inspect.getdoc(function),
            input_schema=_build_schema(self._arguments_type) | {"additionalProperties": False},
            output_schema=None if reply_type is str else _build_schema(reply_type),
            annotations=types.ToolAnnotations(
                title=title,
                read_only_hint=read_only,
                destructive_hint=destructive,
                idempotent_hint=True,  # A repeated change adopts the first one.
                open_world_hint=False,
            ),
        )

    async def call(self, arguments: Mapping[str, Any]) -> str | StructuredReply:
        """Call the tool. Raises `ArgumentError` if one of `arguments` is unknown or invalid."""
        name, known_names = self.definition.name, self._arguments_type.__struct_fields__
        if unknown_names := arguments.keys() - set(known_names):
            raise ArgumentError(
                f"`{name}` has no argument {quote_truncated(min(unknown_names))}, so it did"
                f" nothing. Call it again with only these: {', '.join(known_names)}."
            )
        # Models write null for an argument that they omit, and "5" for 5.
        present = {key: value for key, value in arguments.items() if value is not None}
        try:
            validated = msgspec.convert(present, self._arguments_type, strict=False)
        except msgspec.ValidationError as error:
            raise ArgumentError(
                f"{error}, so `{name}` did nothing. Correct that argument, and call it again."
            ) from None
        return await self._function(**msgspec.structs.asdict(validated))


def _build_field(parameter: inspect.Parameter) -> tuple[str, Any, Any]:
    default = msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default
    return parameter.name, parameter.annotation, default


def _build_schema(struct_type: type[msgspec.Struct]) -> dict[str, Any]:
    """Return the JSON Schema of `struct_type`, with no `$ref`, which many clients do not follow."""
    (root,), components = msgspec.json.schema_components([struct_type], ref_template="{name}")

    def inline_references(node: Any) -> Any:
        match node:
            case {"$ref": name, **siblings}:
                return inline_references(components[name] | siblings)
            case dict():
                return {key: inline_references(value) for key, value in node.items()}
            case list():
                return [inline_references(item) for item in node]
        return node

    return dict(inline_references(root))
