"""The MCP tools that read, through the official client."""

import json
import re

import pytest

from settleq import AsyncClient, AsyncWorkspace
from settleq.mcp.episode import ServerEpisode
from settleq.mcp.server import create_server
from settleq.mcp.tool import MAX_OUTPUT_BYTES
from tests.integration.reads.sample_files import FILES
from tests.support.git import run_git
from tests.support.mcp_agent import connect_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def agent(home):
    async with AsyncClient(home=home) as client:
        workspace = AsyncWorkspace("app", client)
        async with connect_agent(create_server(workspace, ServerEpisode(workspace))) as agent:
            yield agent


@pytest.fixture
def get_object_id(repository):
    return lambda path: run_git(repository, "rev-parse", f"HEAD:{path}")


async def call_for_page(agent, tool_name="read", **arguments):
    result = await agent.call(tool_name, **arguments)
    page = result.structured_content
    assert page["text"] == result.content[0].text
    assert len(page["text"].encode()) <= MAX_OUTPUT_BYTES
    return page


async def follow_cursors(agent, tool_name="read", **arguments):
    pages = [await call_for_page(agent, tool_name, **arguments)]
    while cursor := pages[-1].get("cursor"):
        assert pages[-1]["text"].endswith(f'cursor="{cursor}"]')
        pages.append(await call_for_page(agent, tool_name, **arguments | {"cursor": cursor}))
    return pages


def parse_lines(*pages):
    """Return `{number: text}`, and join the parts of each line that spans `pages`."""
    lines = {}
    for page in pages:
        for number, text in re.findall(r"^ *(\d+)\t(.*)$", page["text"], re.MULTILINE):
            lines[int(number)] = lines.get(int(number), "") + text
    return lines


@pytest.mark.parametrize(
    ("path", "expected_lines", "expected_note"),
    [
        ("text/bom.txt", ["first", "second"], ""),
        ("text/controls.txt", ["a\fb\u2028c\x85d\x1b[2J", "marker"], ""),
        ("text/latin1.c", [r"// caf\xe9", "int limit = 1;"], "not UTF-8"),
        ("text/utf16.txt", ["wide é"], ""),
        ("setup.py", [], "empty"),
        ("opaque/image", [], "binary file of 8 bytes"),
        ("opaque/large.bin", [], "8388609 bytes"),
        ("opaque/large.txt", [], "8388609 bytes"),
        ("opaque/link", [], "symlink to: ../lib"),
    ],
)
async def test_read_gives_numbered_lines_and_blob(
    agent, get_object_id, path, expected_lines, expected_note
):
    page = await call_for_page(agent, path=f"./{path}")
    assert parse_lines(page) == dict(enumerate(expected_lines, 1))
    assert expected_note in page["text"]
    assert page["blob"] == get_object_id(path)
    assert page["blob"] in page["text"]


@pytest.mark.parametrize(
    ("path", "max_lines"), [("long/lines.txt", 2000), ("long/line.txt", 2000), ("lib/a.py", 1)]
)
async def test_read_gives_blob_only_after_last_page(agent, get_object_id, path, max_lines):
    *earlier_pages, last_page = await follow_cursors(agent, path=path, max_lines=max_lines)
    assert parse_lines(*earlier_pages, last_page) == dict(enumerate(FILES[path].splitlines(), 1))
    assert earlier_pages
    assert get_object_id(path)[:8] not in json.dumps(earlier_pages)
    assert last_page["blob"] == get_object_id(path)
    assert "has changed" not in last_page["text"]


async def test_read_withholds_blob_when_start_was_skipped(agent, get_object_id):
    pages = await follow_cursors(agent, path="long/line.txt", start_line=2)
    assert parse_lines(*pages) == {2: "語é" * 30_000, 3: "last"}
    assert get_object_id("long/line.txt") not in json.dumps(pages)
    assert "read it from line 1" in pages[-1]["text"]


@pytest.mark.parametrize("start_line", [9, 10**30])
async def test_read_reports_line_count_when_past_end(agent, start_line):
    page = await call_for_page(agent, path="lib/a.py", start_line=start_line)
    assert "past the end of the file: it has 8 line" in page["text"]
    assert "blob" not in page


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_read_keeps_one_version_when_file_changes(agent, workspace, is_deleted):
    original = workspace.write("changing", "a\nb\n", expect="any")
    first_page = await call_for_page(agent, path="changing", max_lines=1)
    if is_deleted:
        workspace.delete("changing", expect="any")
    else:
        workspace.write("changing", "x\ny\n", expect="any")
    last_page = await call_for_page(agent, path="changing", cursor=first_page["cursor"])
    assert (parse_lines(last_page), last_page["blob"]) == ({2: "b"}, original.blob)
    assert "has changed since" in last_page["text"]


async def test_read_refuses_altered_cursor(agent):
    page = await call_for_page(agent, path="lib/a.py", start_line=2, max_lines=1)
    revision, offset, _, checksum = page["cursor"].split("-")
    for path, cursor in [
        ("lib/a.py", f"{revision}-{offset}-1-{checksum}"),
        ("lib/a.py", f"{revision}-{offset}0-0-{checksum}"),
        ("lib/a.py", f"999-{offset}-0-{checksum}"),
        ("lib/a.py", "next"),
        ("lib/b.ts", page["cursor"]),
    ]:
        assert "omit it" in await agent.call_for_error("read", path=path, cursor=cursor)


async def test_list_gives_tree_only_after_last_page(agent, get_object_id):
    *earlier_pages, last_page = pages = await follow_cursors(agent, "list", path="./many/")
    paths = [line for page in pages for line in page["text"].split("\n")[:-1]]
    assert paths == [path for path in FILES if path.startswith("many/")]
    assert earlier_pages
    assert get_object_id("many") not in json.dumps(earlier_pages)
    assert last_page["tree"] == get_object_id("many")
    assert last_page["tree"] in last_page["text"]
    assert "lib/\n" in await agent.call_for_text("list", path=".")


async def test_glob_gives_paths_or_hint(agent):
    assert await agent.call_for_text("glob", pattern="./*.ts", path="./lib/") == "lib/b.ts\n"
    assert "'**/*.ts'" in await agent.call_for_text("glob", pattern="*.ts")


async def test_grep_gives_lines_context_files_and_notes(agent):
    async def grep(pattern="needle", **arguments):
        return await agent.call_for_text("grep", pattern=pattern, **arguments)

    assert await grep("six", path="./lib/", context=1) == (
        "lib/a.py-5-five\nlib/a.py:6:six\nlib/a.py-7-seven\n"
    )
    assert await grep(glob="*.py", files_only=True) == "lib/a.py\nlib/deep/c.py\n"
    assert await grep("absent", path="lib") == "No matches."
    assert "No file was searched" in await grep(glob="*.rs")
    assert "cannot span lines" in await grep(r"six\nseven")
    assert "'opaque/large.txt' (too large)" in await grep(path="opaque")


@pytest.mark.parametrize(("tool_name", "pattern"), [("glob", "*"), ("grep", "語")])
async def test_search_limits_output_in_bytes(agent, tool_name, pattern):
    text = await agent.call_for_text(tool_name, pattern=pattern, path="many")
    assert len(text.encode()) <= MAX_OUTPUT_BYTES
    assert re.search(r"\[Shown: \d+ of 300", text)


@pytest.mark.parametrize(
    ("tool_name", "arguments", "next_step"),
    [
        ("read", {"path": "lib/"}, "List it"),
        ("read", {"path": "."}, "List it"),
        ("read", {"path": "/lib/a.py"}, "Write it as dir/file"),
        ("read", {"path": "../a.py"}, "Write it as dir/file"),
        ("read", {"path": "./LIB/A.py"}, "'lib/a.py'"),
        ("read", {"path": "opaque/module"}, "Use a path outside"),
        ("glob", {"pattern": "*", "path": "setup.py"}, "Pass its parent"),
        ("grep", {"pattern": "(?<=a)b"}, "no lookaround"),
        ("grep", {"pattern": "a", "context": 101}, "read the file"),
    ],
)
async def test_errors_name_next_step(agent, tool_name, arguments, next_step):
    assert next_step in await agent.call_for_error(tool_name, **arguments)


async def test_read_tools_describe_every_parameter(agent):
    for tool in (await agent.client.list_tools()).tools:
        if tool.annotations.read_only_hint:
            assert all(schema["description"] for schema in tool.input_schema["properties"].values())
