"""The `mcp` command."""

from typing import Annotated
lazy import asyncio

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.commands.episodes import TaskOption
from settleq.cli.options import REDIS_SETTINGS, WorkspaceArgument, create_client, with_settings
from settleq.protocol.episodes import Labels, TaskId
from settleq.settings import Settings
lazy from settleq.client.async_client import AsyncClient
lazy from settleq.client.workspace import AsyncWorkspace
lazy from settleq.mcp.episode import ServerEpisode
lazy from settleq.mcp.stdio import serve_stdio

app = CommandGroup(section="Running")

_STARTUP_TIMEOUT_SECONDS = 10


@app.command("mcp")
@with_settings(*REDIS_SETTINGS)
def run_mcp_server(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    actor: Annotated[
        str, typer.Option("--actor", metavar="NAME", help="The author of the agent's commits.")
    ] = "mcp",
    episode_id: Annotated[
        str | None,
        typer.Option(
            "--episode", metavar="ID", help="Open this episode, or resume it after a restart."
        ),
    ] = None,
    task_id: TaskOption = None,
) -> None:
    """Serve a workspace's files to an MCP agent.

    It uses standard input and output, and records the session as one episode.
    """
    # An unknown workspace fails here, before the slow import of the SDK.
    create_client(settings, _STARTUP_TIMEOUT_SECONDS).current(workspace_id)
    client = AsyncClient(settings.redis_url, queue=settings.queue)
    workspace = AsyncWorkspace(workspace_id, client, actor=actor)
    labels = Labels(task=TaskId(task_id)) if task_id else None
    asyncio.run(serve_stdio(workspace, ServerEpisode(workspace, episode_id, labels)))
