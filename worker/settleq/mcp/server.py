"""The MCP server: its tools, and how their replies and errors are sent."""

from importlib.metadata import version
from typing import Any

import msgspec
from mcp import types
from mcp.server import Server, ServerRequestContext

from settleq.client.workspace import AsyncWorkspace
from settleq.mcp.change_applier import ChangeApplier
from settleq.mcp.change_tools import create_change_tools
from settleq.mcp.episode import ServerEpisode
from settleq.mcp.hints import format_error
from settleq.mcp.read_tools import create_read_tools
from settleq.mcp.recent_calls import RecentCalls, current_request_id
from settleq.protocol.errors import ArgumentError, SettleqError
from settleq.protocol.text import quote_truncated

_INSTRUCTIONS = (
    "These tools read and change a repository that other agents are changing too. Each change is"
    " one commit. Paths are from the repository's root. Prefer `edit`, which keeps others' changes"
    " to the same file, and `multi_edit` for edits that belong together. If a call times out,"
    " repeat it unchanged: it is never applied twice."
)


def create_server(workspace: AsyncWorkspace, episode: ServerEpisode) -> Server[Any]:
    """Return a server whose tools read `workspace`, and change it in the active `episode`."""
    recent_calls = RecentCalls()
    applier = ChangeApplier(workspace, episode, recent_calls)
    tools = {
        tool.definition.name: tool
        for tool in (*create_read_tools(workspace), *create_change_tools(workspace, applier))
    }

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool.definition for tool in tools.values()])

    async def call_tool(
        context: ServerRequestContext[Any], request: types.CallToolRequestParams
    ) -> types.CallToolResult:
        current_request_id.set(str(context.request_id))
        try:
            if request.name not in tools:
                raise ArgumentError(
                    f"There is no tool {quote_truncated(request.name)}. Use one of:"
                    f" {', '.join(tools)}."
                )
            reply = await tools[request.name].call(request.arguments or {})
        except SettleqError as error:
            content = types.TextContent(text=format_error(error))
            return types.CallToolResult(content=[content], is_error=True)
        if isinstance(reply, str):
            return types.CallToolResult(content=[types.TextContent(text=reply)])
        return types.CallToolResult(
            content=[types.TextContent(text=reply.text)],
            structured_content=msgspec.to_builtins(reply),
        )

    async def record_cancellation(
        _: object, notification: types.CancelledNotificationParams
    ) -> None:
        recent_calls.mark_cancelled(str(notification.request_id))

    server = Server(
        "settleq",
        version=version("settleq"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    server.add_notification_handler(
        "notifications/cancelled", types.CancelledNotificationParams, record_cancellation
    )
    return server
