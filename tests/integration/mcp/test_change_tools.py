"""The changing MCP tools, through the official client and against a real owner."""

import re
from contextlib import asynccontextmanager
from itertools import count

import anyio
import pytest

from settleq import AsyncClient, AsyncWorkspace, Client, File, Submodule, Workspace
from settleq.local_stack import LocalStack
from tests.support.git import make_repository, run_git
from tests.support.mcp_agent import connect_agent
from tests.support.waiting import wait_until
lazy from settleq.mcp.episode import ServerEpisode
lazy from settleq.mcp.server import create_server

pytestmark = pytest.mark.anyio

APPEND = {"old_string": "head\n", "new_string": "head\nextra\n"}
_directory_numbers = count()


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return make_repository(
        tmp_path_factory.mktemp("mcp") / "app",
        {"README": "", "odd/caf\udce9": "", "odd/run 10:30": ""},
    )


@pytest.fixture(scope="module")
def other(repository):
    """Another agent's access to the workspace."""
    with LocalStack(repository.with_name("home")) as stack:
        stack.serve(repository, "app")
        with Client(home=stack.home.path) as client:
            yield Workspace("app", client)


@pytest.fixture
def path(other):
    """A new file in a new directory."""
    path = f"d{next(_directory_numbers)}/log"
    other.write(path, "head\n")
    return path


@pytest.fixture
def start_server(repository, other):
    @asynccontextmanager
    async def start(episode_id=None, actor="robot", timeout=30):
        async with AsyncClient(home=repository.with_name("home"), timeout=timeout) as client:
            workspace = AsyncWorkspace("app", client, actor=actor)
            episode = ServerEpisode(workspace, episode_id)
            await episode.activate()
            async with connect_agent(create_server(workspace, episode)) as agent:
                yield agent

    return start


@pytest.fixture
async def agent(start_server):
    async with start_server() as agent:
        yield agent


async def call_for_fields(agent, tool_name, **arguments):
    return (await agent.call(tool_name, **arguments)).structured_content


async def test_identical_call_adopts_latest_change(agent, other, path):
    first = await call_for_fields(agent, "edit", path=path, **APPEND)
    retry = await call_for_fields(agent, "edit", path=f"./{path}", message="Other", **APPEND)
    assert (retry["commit"], first["adopted"], retry["adopted"]) == (first["commit"], False, True)
    assert "unchanged since" in retry["text"]
    assert "a new `operation`" in retry["text"]

    other.edit(path, "extra", "theirs")
    retry = await call_for_fields(agent, "edit", path=path, **APPEND)
    assert (retry["commit"], retry["changed_since"]) == (first["commit"], [path])
    assert f"'{path}' changed since" in retry["text"]

    for _ in range(2):
        await agent.call("edit", path=path, operation=f"again-{first['commit']}", **APPEND)
    assert other.read(path).text == "head\nextra\ntheirs\n"


async def test_identical_call_applies_after_another_change_of_its_path(agent, other, path):
    for _ in range(3):
        await agent.call("edit", path=path, **APPEND)
        assert other.read(path).text == "head\nextra\n"
        await agent.call("edit", path=path, old_string="extra\n", new_string="")
    assert other.read(path).text == "head\n"


async def test_identical_call_applies_after_change_of_its_directory(agent, other, path):
    directory = f"{path}.d"
    for _ in range(2):
        written = await call_for_fields(agent, "write", path=f"{directory}/f", content="x")
        listing = await call_for_fields(agent, "list", path=directory)
        deleted = await call_for_fields(
            agent, "delete", path=f"{directory}/", expect=listing["tree"]
        )
        assert (written["adopted"], deleted["adopted"]) == (False, False)


async def test_identical_call_applies_after_change_of_one_of_its_paths(agent, other, path):
    other.write(f"{path}2", "head\n")
    edits = [{"path": path, **APPEND}, {"path": f"{path}2", **APPEND}]
    await agent.call("multi_edit", edits=edits)
    await agent.call("edit", path=path, old_string="extra\n", new_string="")
    assert not (await call_for_fields(agent, "multi_edit", edits=edits))["adopted"]


async def test_grep_treats_every_letter_as_word_character(agent, other, path):
    other.write(f"{path}.py", "été = 1\nprété = 2\n")
    for pattern in (r"\bété\b", r"^\w{3} ="):
        matches = await agent.call_for_text("grep", pattern=pattern, path=f"{path}.py")
        assert matches == f"{path}.py:1:été = 1\n"


async def test_every_changing_tool_adopts_its_retry(agent, other, path):
    edits = [{"path": path, **APPEND}, {"path": f"{path}2", **APPEND}]
    appended_blob = other.write(f"{path}.expected", "head\nextra\n").blob
    for tool_name, arguments in (
        ("write", {"path": f"{path}2", "content": "head\n"}),
        ("multi_edit", {"edits": edits}),
        ("rename", {"path": path, "to": f"{path}3"}),
        ("delete", {"path": f"{path}3", "expect": appended_blob}),
    ):
        first, retry = [await call_for_fields(agent, tool_name, **arguments) for _ in range(2)]
        assert (retry["adopted"], retry["commit"]) == (True, first["commit"])
        assert other.client.head("app").commit == first["commit"]


async def test_failed_or_unchanged_call_runs_again(agent, other, path):
    edit = {"path": path, "old_string": "late", "new_string": "done"}
    for _ in range(2):
        assert "no_match" in await agent.call_for_error("edit", **edit)
    assert not (await call_for_fields(agent, "write", path=path, content="head\n"))["changed"]
    other.edit(path, "head", "late")
    assert "expect_required" in await agent.call_for_error("write", path=path, content="head\n")
    await agent.call("edit", **edit)
    assert other.read(path).text == "done\n"


async def test_operation_names_one_change_across_servers(start_server, other, path):
    arguments = {"path": path, "operation": path.replace("/", ":"), **APPEND}
    for is_retry in (False, True):
        async with start_server() as agent:
            assert (await call_for_fields(agent, "edit", **arguments))["adopted"] == is_retry
            error = await agent.call_for_error("edit", **arguments | {"new_string": "x"})
            assert "already names another change" in error
    async with start_server(actor="someone else") as agent:
        assert "already names another change" in await agent.call_for_error("edit", **arguments)
    assert other.read(path).text == "head\nextra\n"


@pytest.mark.parametrize("has_operation", [False, True])
async def test_cancelled_call_is_withdrawn_and_its_retry_applies(agent, other, path, has_operation):
    arguments = {"path": path, "operation": path.replace("/", ":") * has_operation, **APPEND}

    async def wait_for_waiter_count(expected):
        await anyio.to_thread.run_sync(
            wait_until, lambda: other.client.current("app").waiting == expected
        )

    pause = other.client.pause("app")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(agent.client.call_tool, "edit", arguments)
        await wait_for_waiter_count(1)
        tasks.cancel_scope.cancel()
    await wait_for_waiter_count(0)
    other.client.unpause("app", pause)
    assert not (await call_for_fields(agent, "edit", **arguments))["adopted"]
    assert (await call_for_fields(agent, "edit", **arguments))["adopted"]
    assert other.read(path).text == "head\nextra\n"


async def test_timeout_names_pause_and_next_step(start_server, other, path):
    async with start_server(timeout=0.1) as agent:
        pause = other.client.pause("app", actor="maintainer")
        error = await agent.call_for_error("edit", path=path, **APPEND)
        other.client.unpause("app", pause)
    assert "of 'maintainer'. Nothing was changed. Repeat the call" in error
    assert "new operation" not in error


async def test_history_survives_restart_and_closed_episode(start_server, other, path, repository):
    episode_id = path.replace("/", "-")
    async with start_server(episode_id) as agent:
        await agent.call("edit", path=path, **APPEND)
        for index in range(70):  # More than one page.
            await agent.call("write", path=f"{path}{index}", content="")
        other.client.transition("app", episode_id, "close")
        await agent.call("write", path=f"{path}.last", content="")
    trailer = "--format=%(trailers:key=Settleq-Episode,valueonly)"
    assert run_git(repository, "log", "-1", trailer, "settleq/app").strip() == f"{episode_id}.2"
    async with start_server(episode_id) as agent:
        assert (await call_for_fields(agent, "edit", path=path, **APPEND))["adopted"]
        for name in (f"{path}69", f"{path}.last"):
            assert (await call_for_fields(agent, "write", path=name, content=""))["adopted"]


async def test_replacing_needs_version_that_caller_saw(agent, other, path):
    blob = (await call_for_fields(agent, "read", path=path))["blob"]
    for tool_name, arguments in (("write", {"content": ""}), ("delete", {})):
        error = await agent.call_for_error(tool_name, path=path, **arguments)
        assert "Call `read` until" in error
        assert "any" not in error
        error = await agent.call_for_error(tool_name, path=path, expect="any", **arguments)
        assert "not a version" in error
    assert "Call `list`" in await agent.call_for_error("delete", path=path.partition("/")[0])

    assert "blob" not in await call_for_fields(agent, "edit", path=path, **APPEND)
    assert "Read it again" in await agent.call_for_error(
        "write", path=path, content="", expect=blob
    )
    blob = other.read(path).blob
    written = await call_for_fields(agent, "write", path=path, content="new\n", expect=blob)
    await agent.call("delete", path=path, expect=written["blob"])


async def test_multi_edit_applies_nothing_when_one_edit_fails(agent, other, path):
    edits = [{"path": path, **APPEND}, {"path": path, "old_string": "absent", "new_string": ""}]
    assert "Edit 2 of 2" in await agent.call_for_error("multi_edit", edits=edits)
    assert other.read(path).text == "head\n"


async def test_missing_path_suggests_its_case_variant(agent, path):
    assert f"'{path}' does" in await agent.call_for_error("edit", path=path.upper(), **APPEND)


async def test_unknown_argument_is_refused(agent, other, path):
    error = await agent.call_for_error("edit", path=path, dry_run=True, **APPEND)
    assert "no argument 'dry_run'" in error
    edits = [{"path": path, "dry_run": True, **APPEND}]
    assert "dry_run" in await agent.call_for_error("multi_edit", edits=edits)
    assert "slash" in await agent.call_for_error("rename", path=path, to="directory/")
    assert other.read(path).text == "head\n"


async def test_every_tool_has_all_annotations_and_descriptions(agent):
    for tool in (await agent.client.list_tools()).tools:
        assert None not in tool.annotations.model_dump().values()
        assert all("description" in schema for schema in tool.input_schema["properties"].values())
        assert "$ref" not in str(tool.input_schema)
    assert agent.client.server_info.version


async def test_listed_forbidden_name_can_be_renamed_and_deleted(agent, other):
    undecodable_path, forbidden_path, *_ = (await agent.call_for_text("list", path="odd")).split(
        "\n"
    )
    blob = (await call_for_fields(agent, "read", path=undecodable_path))["blob"]
    await agent.call("delete", path=undecodable_path, expect=blob)
    await agent.call("rename", path=forbidden_path, to="odd/run")
    assert [entry.path for entry in other.list("odd").entries] == ["odd/run"]


async def test_submodule_can_be_renamed_and_deleted(agent, other):
    gitmodules = '[submodule "m"]\n\tpath = module\n'
    other.patch([File(".gitmodules", gitmodules), File("module", Submodule("1" * 40))])
    await agent.call("rename", path="module", to="moved")
    assert other.read(".gitmodules").text == gitmodules.replace("= module", "= moved")
    assert "`list` on it, and pass the `commit`" in await agent.call_for_error(
        "delete", path="moved"
    )
    assert "List it again" in await agent.call_for_error("delete", path="moved", expect="2" * 40)
    commit = re.search(r"commit: (\w+)", await agent.call_for_text("list", path="moved"))[1]
    await agent.call("delete", path="moved", expect=commit)
    assert other.read(".gitmodules").text == ""
