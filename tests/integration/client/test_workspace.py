"""`Workspace`, against a real owner."""

import asyncio
import json
from functools import partial
from pathlib import Path

import pytest

from settleq import (
    AsyncClient,
    AsyncWorkspace,
    Client,
    Edit,
    EntryUpdate,
    File,
    NoEffectError,
    OutcomeUnknownError,
    RefusedError,
    RejectedError,
    SetupError,
    Submodule,
    Symlink,
    TimedOutError,
    UnavailableError,
    Workspace,
)
from settleq.local_stack import LocalStack
from tests.support.deployment import parse_json_lines, run_cli
from tests.support.git import make_repository, run_git


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    files = {"start.txt": "start\n", "image": b"\xff\0", "lib/deep/a.py": ""}
    return make_repository(tmp_path_factory.mktemp("workspace") / "app", files)


@pytest.fixture(scope="module")
def home(repository):
    with LocalStack(repository.with_name("home")) as stack:
        stack.serve(repository, "app")
        yield stack.home.path


@pytest.fixture
def workspace(home):
    with Client(home=home) as client:
        yield Workspace("app", client, actor="agent-7")


def test_change_creates_commit_that_stays_readable(workspace, repository):
    first = workspace.write("new/dir/a.txt", "one\r\n")
    second = workspace.edit(
        "new/dir/a.txt", "one\n", "two\n", expect=first.blob, message="Count on"
    )
    assert (
        run_git(repository, "show", "-s", "--format=%P %an %s", str(second))
        == f"{first} agent-7 Count on"
    )
    assert second.diff.endswith("-one\r\n+two\r\n")
    current, past = (
        workspace.read("new/dir/a.txt", revision=revision) for revision in (None, first.revision)
    )
    assert (current.text, current.blob, current.head.commit) == (
        "two\r\n",
        second.blob,
        second.commit,
    )
    assert (past.text, past.blob, past.head.commit) == ("one\r\n", first.blob, first.commit)
    unchanged = workspace.write("new/dir/a.txt", current.text)
    assert (unchanged.changed, unchanged.commit, unchanged.blob) == (
        False,
        second.commit,
        second.blob,
    )


@pytest.mark.parametrize(
    ("path", "recursive", "entries"),
    [
        ("", False, {"image": "file", "lib": "directory", "start.txt": "file"}),
        ("lib/", False, {"lib/deep": "directory"}),
        ("lib", True, {"lib/deep/a.py": "file"}),
    ],
)
def test_list_returns_entries_of_past_revision(workspace, path, recursive, entries):
    workspace.write("lib/later", "")
    listing = workspace.list(path, recursive=recursive, revision=1)
    assert {entry.path: entry.kind for entry in listing.entries} == entries


@pytest.mark.parametrize(
    ("path", "revision", "message"),
    [
        ("missing", None, "not_found.*does not exist"),
        ("./start.txt", None, "not_found.*repository's root"),
        ("lib", None, "directory"),
        ("image", None, "not_text"),
        ("start.txt", 10**6, "unknown_revision"),
        ("start.txt", 0, "malformed"),
        pytest.param("a" * 40_000, None, "too_large", id="long"),
    ],
)
def test_read_raises_no_effect_error(workspace, path, revision, message):
    with pytest.raises(NoEffectError, match=message):
        workspace.read(path, revision=revision)


def test_patch_and_rename_are_atomic(workspace, repository):
    created = workspace.patch([File("p/z", "z"), File("p/run", "run", executable=True)])
    assert created.blobs == {path: workspace.read(path).blob for path in ("p/run", "p/z")}
    for call, code in [
        (partial(workspace.patch, [File("p/a", "a"), File("p/z", "lost")]), "expect_required"),
        (partial(workspace.delete, "p/z"), "expect_required"),
        (partial(workspace.rename, "p/run", "p/z"), "file_changed"),
        (partial(workspace.rename, "p/run", "p/a", expect="0" * 40), "file_changed"),
        (partial(workspace.rename, "p/a", "p/b", operation="missing"), "not_found"),
    ]:
        with pytest.raises(NoEffectError, match=code):
            call()
    moved = workspace.rename("p/run", "p/Run")
    assert (
        run_git(repository, "diff", "--summary", str(created), str(moved))
        == " rename p/{run => Run} (100%)"
    )


def test_base_replaces_expect_when_it_is_head(workspace):
    workspace.write("based", "one")
    base = workspace.read("based").head
    assert workspace.write("based", "two", base=base).revision == base.revision + 1
    with pytest.raises(RefusedError, match="stale_base"):
        workspace.write("based", "three", base=base)


def test_patch_of_thousand_files_fits_minimum_result_limit(workspace):
    change = workspace.patch(
        (File(f"many/{index}", "x") for index in range(1000)), max_result_bytes=1024
    )
    assert (change.truncated, change.blob) == (True, workspace.read("many/999").blob)


def test_retry_adopts_for_every_method(workspace):
    calls = [
        partial(workspace.write, "r/a", "1", operation="write"),
        partial(workspace.edit, "r/a", "1", "11", operation="edit"),
        partial(workspace.patch, [File("r/b", "b")], operation="patch"),
        partial(workspace.rename, "r/a", "r/c", operation="rename"),
        partial(workspace.delete, "r/c", expect="any", operation="delete"),
    ]
    first_changes = [call() for call in calls]
    for call, first in zip(calls, first_changes, strict=True):
        retried = call()
        assert (first.adopted, retried.adopted) == (False, True)
        assert (retried.commit, retried.blobs, retried.diff) == (
            first.commit,
            first.blobs,
            first.diff,
        )
    assert workspace.client.head("app").commit == first_changes[-1].commit
    with pytest.raises(RejectedError, match="conflict"):
        workspace.rename("r/b", "r/d", operation="rename")


def test_retry_adopts_failure_when_edit_would_now_apply(workspace):
    for _ in range(2):
        with pytest.raises(NoEffectError, match="not_found"):
            workspace.edit("late", "a", "b", operation="early")
        workspace.write("late", "a")


def test_workspace_rejects_invalid_arguments(workspace):
    with pytest.raises(RejectedError, match="operation"):
        workspace.write("wrong", "", operation="")
    with pytest.raises(TypeError, match="expected_blob"):
        workspace.write("wrong", "", expected_blob="any")
    with pytest.raises(RejectedError, match="the same"):
        workspace.rename("start.txt", "start.txt")


@pytest.mark.parametrize(
    ("method_name", "arguments", "options"),
    [
        ("write", ("typed", bytearray(b"x")), {}),
        ("write", (Path("typed"), ""), {}),
        ("write", ("typed", ""), {"operation": 0}),
        ("edit", ("start.txt", "start", ""), {"replace_all": 0}),
        ("multi_edit", (Edit("start.txt", "start", ""),), {}),
        ("multi_edit", (iter([Edit("start.txt", "start", b"")]),), {}),
        ("multi_edit", ([{"path": "start.txt"}],), {}),
        ("patch", ([File("typed", 1)],), {}),
        ("patch", (File("typed", ""),), {}),
        ("patch", ([File("typed", Symlink(b"a"))],), {}),
        ("patch", ([File("typed", Symlink("a"), executable=True)],), {}),
        ("patch", ([File("typed", Submodule("main"))],), {}),
        ("patch", ([File("typed", b"\xff", expect="Any")],), {}),
        ("patch", ([{"path": "typed", "content": "", "symlink": "a"}],), {}),
        ("apply_entries", ([("typed", None, None)], list), {}),
        ("apply_entries", ([EntryUpdate("typed", None, (0o40000, "1" * 40))], list), {}),
        ("apply_entries", ([EntryUpdate("typed", (0o100644,), None)], list), {}),
        ("apply_entries", ([], list), {}),
        ("apply_entries", ([EntryUpdate("typed", None, None)], b""), {}),
        ("rename", ("start.txt", None), {}),
        ("delete", ("start.txt",), {"expect": True}),
    ],
)
def test_change_rejects_argument_of_wrong_type(workspace, method_name, arguments, options):
    with pytest.raises(RejectedError, match="malformed"):
        getattr(workspace, method_name)(*arguments, **options)


def test_rename_and_delete_adopt_patch_that_was_recorded_for_them(workspace, home):
    blob = workspace.write("old-a", "x").blob
    moved = [File("old-a", None, expect=blob), File("old-b", "x", False, "absent")]
    renamed = workspace.patch(moved, operation="old-rename")
    deleted = workspace.patch([File("old-b", None, expect=blob)], operation="old-delete")
    assert workspace.rename("old-a", "old-b", operation="old-rename").commit == renamed.commit
    assert workspace.delete("old-b", expect=blob, operation="old-delete").commit == deleted.commit

    for operation_id in ("old-rename", "old-delete"):
        assert run_cli("erase", "--home", home, "app", operation_id, "--yes").returncode == 0
    assert workspace.rename("old-a", "old-b", operation="old-rename").commit == renamed.commit
    assert workspace.delete("old-b", expect=blob, operation="old-delete").commit == deleted.commit


def test_new_tool_is_not_sent_to_owner_that_lacks_it(deployment):
    presence = {"place": "1", "path": "/app", "revision": 1, "obstacle": None}
    deployment.redis.set("settleq:owner:app", json.dumps(presence))
    with pytest.raises(SetupError, match="older version"):
        Workspace("app", deployment.create_client()).rename("a", "b")
    assert deployment.redis.llen("rq:queue:settleq") == 0


def test_bulk_replay_skips_rejected_edit_that_caller_repeated(workspace, home):
    workspace.write("replayed", "head\n")
    in_episode = Workspace("app", workspace.client, episode="late")
    with pytest.raises(RejectedError, match="unknown_episode"):
        in_episode.edit("replayed", "head\n", "head\nextra\n")
    workspace.client.transition("app", "late", "open")
    in_episode.edit("replayed", "head\n", "head\nextra\n")
    output = run_cli("dlq", "replay", "--all", "--yes", "--json", "--home", home).stdout
    assert "generated_id" in [outcome["reason"] for outcome in parse_json_lines(output)]
    assert workspace.read("replayed").text == "head\nextra\n"


def test_workspace_names_unknown_workspace(workspace):
    misspelt = Workspace("ap", workspace.client)
    for call in (
        misspelt.list,
        partial(misspelt.write, "a", ""),
        partial(misspelt.rename, "a", "b", operation="x"),
    ):
        with pytest.raises(RejectedError, match=r"no workspace ap\. Check the name"):
            call()


def test_timeout_names_missing_owner(workspace):
    workspace.client.open("alone", repository="r", commit="a" * 40, tree="b" * 40)
    unserved = Workspace("alone", workspace.client)
    with pytest.raises(UnavailableError, match="No owner"):
        unserved.read("a", timeout=0.1)
    with pytest.raises(OutcomeUnknownError, match=r"Operation first was granted.*No owner"):
        unserved.write("a", "", operation="first", timeout=2)
    assert workspace.client.get("alone", "first").cancel_requested
    with pytest.raises(TimedOutError, match="No owner"):
        unserved.write("a", "", operation="second", timeout=0.1)
    with pytest.raises(RefusedError):
        unserved.write("a", "", operation="second")


def test_async_workspace_reads_own_writes_under_concurrency(workspace, home):
    async def append_line(shared, line):
        await shared.edit("shared", "end", f"{line}\nend")
        assert line in (await shared.read("shared")).text.split()

    async def run_scenario():
        async with AsyncClient(home=home) as client:
            shared = AsyncWorkspace("app", client)
            await shared.write("shared", "end")
            await asyncio.gather(*(append_line(shared, line) for line in "abcdefgh"))
            await shared.rename("shared", "joined")

    asyncio.run(run_scenario())
    assert sorted(workspace.read("joined").text.split()) == sorted([*"abcdefgh", "end"])
