"""`settleq mcp`, as a real process on standard input and output."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
lazy import mcp

from settleq import Workspace
from settleq.ledger.backends.factory import connect_database
from settleq.ledger.views.episodes import iter_episodes
from tests.support.git import make_repository, run_git
from tests.support.mcp_agent import connect_agent
from tests.support.waiting import wait_until

FILES = {"app.py": "a = 1\nb = 2\n", "docs/notes.md": "Alpha\r\nbeta\r\n", "logo.png": b"beta\0"}


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def repository(tmp_path):
    return make_repository(tmp_path / "app", FILES)


async def run_agent_session(agent, other_agent):
    """Use every tool of `agent`, while the workspace `other_agent` makes a concurrent edit."""
    assert "docs/" in await agent.call_for_text("list")
    assert "docs/notes.md" in await agent.call_for_text("glob", pattern="**/*.md")
    assert "docs/notes.md:2:beta" in await agent.call_for_text("grep", pattern="^beta$")
    other_agent.edit("app.py", "a = 1", "a = 10")
    assert "+b = 20" in await agent.call_for_text(
        "edit", path="app.py", old_string="2", new_string="20"
    )
    edits = [
        {"path": "app.py", "old_string": "b", "new_string": "gamma"},
        {"path": "docs/notes.md", "old_string": "beta", "new_string": "gamma"},
    ]
    await agent.call("multi_edit", edits=edits)
    assert other_agent.read("app.py").text == "a = 10\ngamma = 20\n"

    await agent.call("rename", path="docs/", to="manual/")
    blob = (await agent.call("read", path="manual/notes.md")).structured_content["blob"]
    await agent.call("write", path="manual/notes.md", content='{"json": 1}\n', expect=blob)
    assert other_agent.read("manual/notes.md").text == '{"json": 1}\r\n'
    blob = (await agent.call("read", path="logo.png")).structured_content["blob"]
    await agent.call("delete", path="logo.png", expect=blob)


def test_sdk_client_session_uses_every_tool_in_one_episode(settleq_stack, repository):
    """This also tests the public `settleq_stack` fixture, which the others avoid for speed."""
    settleq_stack.serve(repository, "app")
    server = mcp.StdioServerParameters(
        command=sys.executable,
        args=["-m", "settleq", "mcp", "app", "--actor", "robot"],
        env=settleq_stack.environment,
    )

    async def connect_and_run_session():
        async with connect_agent(server) as agent:
            await run_agent_session(agent, Workspace("app"))

    asyncio.run(connect_and_run_session())
    with closing(connect_database(settleq_stack.settings.database_url)) as database:
        (summary,) = wait_until(
            lambda: [
                summary
                for summary in iter_episodes(database, "app")
                if summary.episode.state == "closed"
            ]
        )
    assert summary.edit_count == 5
    log_format = "--format=%an %(trailers:key=Settleq-Episode,valueonly)"
    author, episode_id = run_git(repository, "log", "-1", log_format, "settleq/app").split()
    assert (author, episode_id) == ("robot", summary.episode.id)


def test_server_exits_with_error_when_workspace_is_unknown(deployment):
    deployment.start_worker()
    completed = deployment.run_cli("mcp", "unknown")
    assert completed.returncode == 1
    assert "has not been opened" in completed.stderr


@pytest.mark.parametrize(("options", "state"), [([], "closed"), (["--episode", "run"], "detached")])
def test_sigterm_withdraws_waiting_change_and_ends_episode(deployment, repository, options, state):
    deployment.start_worker()
    deployment.spawn("-m", "settleq", "owner", repository).wait_for_log("Serving")
    client = deployment.create_client()
    client.pause("app")
    client_info = {"name": "test", "version": "1"}
    handshake = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client_info}
    write = {"name": "write", "arguments": {"path": "new", "content": ""}}
    with subprocess.Popen(
        [sys.executable, "-m", "settleq", "mcp", "app", *options],
        env=os.environ | deployment.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        for message in (
            {"id": 1, "method": "initialize", "params": handshake},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": write},
        ):
            print(json.dumps({"jsonrpc": "2.0"} | message), file=process.stdin, flush=True)
        wait_until(lambda: client.current("app").waiting == 1)
        process.terminate()
        assert process.wait(30) == 0
    assert client.current("app").waiting == 0
    summaries = iter_episodes(deployment.ledger.database, "app")
    assert [summary.episode.state for summary in summaries] == [state]
