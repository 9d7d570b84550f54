"""Running the MCP server on standard input and output."""

import signal
import sys
from typing import override

import anyio
from mcp.server.stdio import stdio_server

from settleq.client.workspace import AsyncWorkspace
from settleq.mcp.episode import ServerEpisode
from settleq.mcp.server import create_server


class _CancellableFile(anyio.AsyncFile[str]):
    """A file whose read does not delay a cancellation until the next line arrives."""

    @override
    async def readline(self) -> str:
        return await anyio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)


async def serve_stdio(workspace: AsyncWorkspace, episode: ServerEpisode) -> None:
    """Serve `workspace` in `episode`, until the input ends or a signal arrives.

    Unfinished changes are then withdrawn.
    """
    server = create_server(workspace, episode)
    # An abandoned read of `sys.stdin` would hold a lock that the interpreter needs to exit.
    stdin = _CancellableFile(
        open(sys.stdin.fileno(), encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
    )
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        await episode.activate()
        try:
            async with anyio.create_task_group() as tasks:

                async def cancel_on_signal() -> None:
                    await anext(signals)
                    tasks.cancel_scope.cancel()

                tasks.start_soon(cancel_on_signal)
                tasks.start_soon(episode.keep_fresh)
                async with stdio_server(stdin) as (read_stream, write_stream):
                    await server.run(
                        read_stream, write_stream, server.create_initialization_options()
                    )
                tasks.cancel_scope.cancel()
        except* BrokenPipeError:
            pass  # The client has exited.
        finally:
            await episode.end()
