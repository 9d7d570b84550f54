"""An agent that calls MCP tools through the official client."""

from contextlib import asynccontextmanager

lazy import mcp


class McpAgent:
    """Calls the tools of the connected `client`."""

    def __init__(self, client):
        self.client = client

    async def call(self, tool_name, **arguments):
        """Return the result of a call that must succeed."""
        result = await self.client.call_tool(tool_name, arguments)
        assert not result.is_error, result.content[0].text
        return result

    async def call_for_text(self, tool_name, **arguments):
        return (await self.call(tool_name, **arguments)).content[0].text

    async def call_for_error(self, tool_name, **arguments):
        """Return the message of a call that must fail."""
        result = await self.client.call_tool(tool_name, arguments)
        assert result.is_error, result.content[0].text
        return result.content[0].text


@asynccontextmanager
async def connect_agent(server):
    """Connect to `server`, which is a `Server` in this process or `StdioServerParameters`."""
    async with mcp.Client(server) as client:
        yield McpAgent(client)
