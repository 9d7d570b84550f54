from concurrent.futures import ThreadPoolExecutor

import pytest

from settleq import EpisodeId, Mover, Workspace
from settleq.internal.file_lock import FileLock
from settleq.protocol.errors import (
    ArgumentError,
    MergeConflictError,
    NoEffectError,
    RefusedError,
    RejectedError,
    SetupError,
)
from tests.support.git import commit_files, make_repository


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def client(owner_harness):
    return owner_harness.client


@pytest.fixture
def workspace(owner_harness):
    return owner_harness.workspace


@pytest.fixture
def owner(owner_harness):
    return owner_harness.start_owner()


@pytest.fixture
def mover(owner_harness, owner, client, workspace):
    """A mover of a workspace that is at revision 2."""
    workspace.edit("log", "end", "one end")
    return Mover(client, owner_harness.path, "app")


def collect_garbage(owner_harness):
    owner_harness.run_git("reflog", "expire", "--expire=now", "--all")
    owner_harness.run_git("gc", "--quiet", "--prune=now")


def create_dangling_commit(owner_harness):
    """Create a root commit that has main's tree, and that no ref protects."""
    return owner_harness.run_git("commit-tree", "main^{tree}", "-m", "Dangling")


def commit_to_branch_externally(owner_harness):
    head_commit = owner_harness.client.head("app").commit
    owner_harness.wait_for_branch(head_commit)
    commit = owner_harness.run_git(
        "commit-tree", f"{head_commit}^{{tree}}", "-p", head_commit, "-m", "External"
    )
    owner_harness.run_git("branch", "--force", "settleq/app", commit)
    return commit


def test_rewind_and_undo_add_commits_and_adopt_retries(owner_harness, client, workspace, mover):
    original_head, token = client.head("app"), client.pause("app")
    with pytest.raises(RefusedError, match=r"busy.*settleq pause.*`token`"):
        mover.rewind(1, operation="busy")
    with pytest.raises(NoEffectError, match="unknown_revision"):
        mover.rewind(2, token=token)
    rewind_head = mover.rewind(1, token=token, operation="rewind").head
    owner_harness.wait_for_branch(rewind_head.commit)
    assert workspace.read("log").text == "end"
    client.unpause("app", token)
    undo_head = mover.undo(operation="undo").head
    assert (undo_head.revision, undo_head.tree) == (4, original_head.tree)
    assert owner_harness.run_git("rev-parse", f"{undo_head.commit}~2") == original_head.commit

    assert mover.rewind(1, operation="rewind").head == rewind_head
    assert mover.undo(operation="undo").head == undo_head
    with pytest.raises(RejectedError, match="conflict"):
        mover.rewind(2, operation="rewind")
    with pytest.raises(RejectedError, match="conflict"):
        mover.undo(operation="rewind")
    with pytest.raises(RefusedError, match="busy"):
        mover.rewind(1, operation="busy")
    with pytest.raises(RefusedError, match="no_offer"):
        mover.undo()
    assert client.head("app") == undo_head


def test_moves_survive_gc_when_no_owner_is_running(
    owner_harness, client, workspace, owner, mover, tmp_path
):
    owner_harness.stop_process(owner)
    with pytest.raises(ArgumentError, match="`repository`") as error_info:
        Mover(client, make_repository(tmp_path / "other", {}), "app").rewind(1)
    assert error_info.value.parameter == "repository"
    mover.rewind(1)
    collect_garbage(owner_harness)
    mover.undo()
    with pytest.raises(NoEffectError, match=r"would_drop_commits.*`force`"):
        mover.rebase(create_dangling_commit(owner_harness))
    head = mover.rebase(create_dangling_commit(owner_harness), force=True).head
    assert (head.epoch, head.revision) == (2, 5)
    assert mover.rebase(head.commit) is None
    with pytest.raises(SetupError, match="no history"):
        mover.sync("main")
    collect_garbage(owner_harness)
    owner_harness.start_owner()
    owner_harness.wait_for_branch(head.commit)
    texts = [workspace.read("log", revision=revision).text for revision in range(1, 6)]
    assert texts == ["end", "one end", "end", "one end", "end"]


def test_move_unpins_nothing_when_another_move_gets_lock_first(
    owner_harness, client, owner, mover, monkeypatch
):
    owner_harness.stop_process(owner)
    original_start_move = mover._start_move

    def rebase_and_start_move():
        other_mover = Mover(client, owner_harness.path, "app")
        other_mover.rebase(create_dangling_commit(owner_harness), force=True)
        return original_start_move()

    monkeypatch.setattr(mover, "_start_move", rebase_and_start_move)
    mover.rewind(1)
    collect_garbage(owner_harness)
    assert owner_harness.run_git("cat-file", "-t", client.head("app", 3).commit) == "commit"


def test_move_is_refused_when_another_move_holds_lock(owner_harness, mover):
    with FileLock(owner_harness.path / ".git/settleq/workspaces/app/mover") as lock:
        assert lock.try_acquire()
        with pytest.raises(RefusedError, match="busy: Another move"):
            mover.rewind(1)
    assert mover.rewind(1).head.revision == 3


@pytest.mark.parametrize("method_name", ["rebase", "sync"])
def test_rebase_and_sync_adopt_retries_when_head_and_branch_have_changed(
    owner_harness, client, workspace, mover, method_name
):
    move = getattr(mover, method_name)
    owner_harness.run_git("branch", "topic", client.head("app").commit)
    assert move("topic", operation="unchanged") is None
    commit = owner_harness.run_git("commit-tree", "topic^{tree}", "-p", "topic", "-m", "Next")
    owner_harness.run_git("branch", "--force", "topic", commit)
    assert move("topic", operation="unchanged") is None
    moved = move("topic", operation="moved")
    assert (moved.head.commit, moved.adopted) == (commit, False)

    revision = workspace.write("new", "x").revision
    owner_harness.run_git("branch", "-D", "topic")
    token = client.pause("app")
    assert move("topic", operation="unchanged") is None
    for name in ("topic", commit):
        retry = move(name, operation="moved")
        assert (retry.head, retry.adopted) == (moved.head, True)
    with pytest.raises(RejectedError, match="conflict"):
        move("main", operation="moved")
    with pytest.raises(RefusedError, match="new id"):
        move("main", operation="unchanged")
    client.cancel("app", "cancelled")
    with pytest.raises(RefusedError, match="cancelled"):
        move("main", operation="cancelled")
    assert not client.unpause("app", token).adopted
    assert client.head("app").revision == revision


@pytest.mark.parametrize(("method_name", "argument"), [("rewind", 1), ("sync", "main")])
def test_concurrent_moves_share_one_outcome_when_id_is_equal(
    owner_harness, client, mover, method_name, argument
):
    commit_files(owner_harness.path, {"theirs": "theirs"})

    def move(_):
        twin = Mover(client, owner_harness.path, "app")
        return getattr(twin, method_name)(argument, operation="move").head

    with ThreadPoolExecutor(3) as executor:
        heads = set(executor.map(move, range(3)))
    current = client.current("app")
    assert (heads, current.head.revision, current.reserved_by) == ({current.head}, 3, None)


def test_mover_rejects_arguments_of_wrong_type(owner_harness, client, mover):
    for parameter, call in {
        "repository": lambda: Mover(client, None, "app"),
        "workspace": lambda: Mover(client, owner_harness.path, b"app"),
        "revision": lambda: mover.rewind(True),
        "operation": lambda: mover.undo(operation=1),
        "token": lambda: mover.undo(token=b"token"),
        "force": lambda: mover.rebase("main", force="no"),
        "squashed": lambda: mover.sync("main", squashed="2"),
        "name": lambda: mover.sync(None),
        "timeout": lambda: mover.sync("main", timeout="1"),
    }.items():
        with pytest.raises(ArgumentError, match=f"`{parameter}` must be"):
            call()


def test_rebase_and_sync_accept_externally_moved_branch(owner_harness, workspace, owner, mover):
    external_commit = commit_to_branch_externally(owner_harness)
    assert mover.rebase("settleq/app").head.commit == external_commit
    workspace.write("a", "a")
    external_commit = commit_to_branch_externally(owner_harness)
    workspace.write("b", "b")
    owner.wait_for_log("settleq sync app settleq/app")
    merge_commit = mover.sync("settleq/app").head.commit
    owner_harness.wait_for_branch(merge_commit)
    assert owner_harness.run_git("rev-parse", f"{merge_commit}^2") == external_commit


def test_sync_handles_squash_conflict_and_fast_forward(owner_harness, client, workspace, mover):
    client.transition("app", EpisodeId("run"), "open")
    Workspace("app", client, episode=EpisodeId("run")).write("draft", "draft")
    owner_harness.wait_for_branch(client.head("app").commit)
    assert "Settleq-Episode: run" in owner_harness.run_git("show", "-s", "settleq/app")
    owner_harness.run_git("merge", "--squash", "settleq/app")
    squash_message = (owner_harness.path / ".git/SQUASH_MSG").read_text()
    main_commit = commit_files(owner_harness.path, {"theirs": "theirs"}, squash_message)
    workspace.edit("log", "one", "two")
    workspace.delete("draft", expect="any")
    original_head = client.head("app")
    merge_head = mover.sync("main").head
    parents = owner_harness.run_git("show", "-s", "--format=%P", merge_head.commit).split()
    assert parents == [original_head.commit, main_commit]
    assert [entry.path for entry in workspace.list().entries] == ["dir", "log", "theirs"]
    assert workspace.read("log").text == "two end"
    assert mover.sync("main") is None

    commit_files(owner_harness.path, {"log": "three end"})
    with pytest.raises(MergeConflictError) as error_info:
        mover.sync("main")
    assert error_info.value.paths == ["log"]
    current = client.current("app")
    assert (current.head, current.reserved_by) == (merge_head, None)

    owner_harness.run_git("merge", "--no-edit", "-Xours", merge_head.commit)
    fast_forward_head = mover.sync("main").head
    assert fast_forward_head.epoch == 3
    assert fast_forward_head.commit == owner_harness.run_git("rev-parse", "main")
    workspace.edit("log", "three", "four")
    owner_harness.wait_for_branch(client.head("app").commit)
