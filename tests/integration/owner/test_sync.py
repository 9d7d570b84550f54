"""`Mover.sync`, and rewinds across it, with a real ledger."""

import stat
import subprocess

import pytest

from settleq import AmbiguousSquashError, MergeConflictError, Mover
from settleq.protocol.errors import (
    ArgumentError,
    NoEffectError,
    RefusedError,
    RejectedError,
    TimedOutError,
    UnavailableError,
)
from tests.support.git import commit_files, list_files, run_git


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def workspace(owner_harness):
    return owner_harness.workspace


@pytest.fixture
def mover(owner_harness):
    owner_harness.start_owner()
    return Mover(owner_harness.client, owner_harness.path, "app")


def get_head_commit(owner_harness):
    return owner_harness.client.head("app").commit


def read_files(owner_harness):
    """Return the content of each top-level file of the head."""
    commit = get_head_commit(owner_harness)
    paths = [path for path in list_files(owner_harness.path, commit) if "/" not in path]
    return {path: owner_harness.run_git("show", f"{commit}:{path}") for path in paths}


def squash_into_main(owner_harness, _last_taken_commit=None):
    owner_harness.run_git("merge", "--squash", get_head_commit(owner_harness))
    owner_harness.run_git("commit", "--no-edit")


def rebase_onto_main(owner_harness, last_taken_commit):
    head_commit = get_head_commit(owner_harness)
    commits = owner_harness.run_git(
        "rev-list", "--reverse", "--no-merges", head_commit, f"^{last_taken_commit}", "^main"
    )
    owner_harness.run_git("cherry-pick", *commits.split())


@pytest.mark.parametrize(
    ("options", "expected"), [({"squashed": 2}, "end"), ({"not_squashed": True}, "TLS")]
)
def test_sync_stops_when_main_repeats_rewound_change(
    owner_harness, workspace, mover, options, expected
):
    workspace.edit("log", "end", "TLS")
    mover.rewind(1)
    commit_files(owner_harness.path, {"log": "TLS"})
    with pytest.raises(AmbiguousSquashError, match=r"`squashed` 2.*`not_squashed`") as error_info:
        mover.sync("main", markers=True, operation="sync")
    assert (error_info.value.paths, error_info.value.revision) == (["log"], 2)
    for invalid_options in (
        {"squashed": 0},
        {"squashed": 4},
        {"squashed": 2, "not_squashed": True},
    ):
        with pytest.raises(ArgumentError, match="`squashed`"):
            mover.sync("main", **invalid_options)
    head = mover.sync("main", operation="sync", **options).head
    assert read_files(owner_harness) == {"log": expected}
    assert mover.sync("main", operation="sync", **options).head == head


def test_sync_assumes_squash_without_trailers_when_git_alone_conflicts(
    owner_harness, workspace, mover
):
    for index in range(3):
        squashed = workspace.write("log", f"squashed {index}", expect="any")
        commit_files(owner_harness.path, {"log": f"squashed {index}"})
        workspace.edit("log", "squashed", "later")
        assert mover.sync("main").assumed_squash == squashed.revision
        assert read_files(owner_harness) == {"log": f"later {index}"}


@pytest.mark.parametrize("take_commits", [squash_into_main, rebase_onto_main])
def test_sync_keeps_later_edits_for_several_rounds(owner_harness, workspace, mover, take_commits):
    last_taken_commit = "main"
    for index in range(3):
        commit_files(owner_harness.path, {"theirs": str(index)})
        workspace.write(f"draft{index}", "draft")
        mover.rewind(workspace.write("mistake", "mistake").revision - 1)
        workspace.write("log", f"taken {index}", expect="any")
        take_commits(owner_harness, last_taken_commit)
        last_taken_commit = get_head_commit(owner_harness)
        workspace.write("log", f"later {index}", expect="any")
        workspace.delete(f"draft{index}", expect="any")
        mover.sync("main")
        assert read_files(owner_harness) == {"log": f"later {index}", "theirs": str(index)}


def test_sync_commits_conflicts_when_markers_is_set(owner_harness, workspace, mover):
    commit_files(owner_harness.path, {"image": b"\0base", "deleted": "base"})
    mover.sync("main")
    workspace.write("log", "ours\n", expect="any")
    workspace.write("image", b"\0ours", expect="any")
    workspace.delete("deleted", expect="any")
    commit_files(owner_harness.path, {"log": "theirs\n", "image": b"\0theirs", "deleted": "theirs"})
    synced = mover.sync("main", markers=True, operation="sync")
    assert synced.conflicts == ("deleted", "image", "log")
    assert read_files(owner_harness) == {
        "deleted": "theirs",
        "image": "\0ours",
        "log": "<<<<<<< HEAD\nours\n=======\ntheirs\n>>>>>>> MERGE_HEAD",
    }
    workspace.write("log", "resolved", expect="any")
    retry = mover.sync("main", markers=True, operation="sync")
    assert (retry.adopted, retry.head, retry.conflicts) == (True, synced.head, synced.conflicts)
    assert mover.sync("main") is None


def test_sync_leaves_working_tree_index_and_branches_alone(owner_harness, workspace, mover):
    workspace.write("ours", "ours")
    commit_files(owner_harness.path, {"theirs": "theirs"})
    owner_harness.run_git("config", "core.sharedRepository", "group")
    (owner_harness.path / "log").write_text("unstaged")
    git_directory = owner_harness.path / ".git"
    hook = git_directory / "hooks/reference-transaction"
    hook.write_text(f"#!/bin/sh\necho hook > {owner_harness.path}/log\n")
    hook.chmod(0o755)
    files = [owner_harness.path / "log", git_directory / "index", git_directory / "refs/heads/main"]
    contents = [file.read_bytes() for file in files]
    head = Mover(owner_harness.client, owner_harness.path, "app").sync("main").head
    assert [file.read_bytes() for file in files] == contents
    assert owner_harness.run_git("rev-parse", "refs/settleq/moves/app") == head.commit
    assert {path.suffix for path in git_directory.glob("objects/pack/*")} == {".idx", ".pack"}
    running_moves = git_directory / "settleq/workspaces/app/running-moves"
    assert running_moves.stat().st_mode & stat.S_IWGRP
    assert not any(running_moves.iterdir())


def test_sync_starts_as_many_git_processes_for_longer_histories(
    owner_harness, workspace, mover, monkeypatch
):
    original_popen, process_counts = subprocess.Popen, []

    def count_process(*arguments, **options):
        process_counts[-1] += 1
        return original_popen(*arguments, **options)

    last_taken_commit = "main"
    for edit_count in (1, 2, 12):
        for index in range(edit_count):
            workspace.write("log", f"{edit_count} {index}", expect="any")
            commit_files(owner_harness.path, {"theirs": f"{edit_count} {index}"})
        rebase_onto_main(owner_harness, last_taken_commit)
        last_taken_commit = get_head_commit(owner_harness)
        workspace.write("log", f"{edit_count}", expect="any")
        process_counts.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", count_process)
            mover.sync("main")
    assert process_counts[1] == process_counts[2]


def test_sync_fetches_blobs_of_partial_clone_or_says_why_not(owner_harness, tmp_path):
    origin, clone = owner_harness.path, tmp_path / "clone" / "app"
    commit_files(origin, {"log": "a\nb\nc\nd\n", ".gitattributes": "log merge=union"})
    run_git(origin, "config", "uploadpack.allowFilter", "true")
    run_git(tmp_path, "clone", "--quiet", "--filter=blob:none", f"file://{origin}", clone)
    owner_harness.path = clone
    owner_harness.start_owner()
    owner_harness.workspace.edit("log", "a", "ours")
    commit_files(origin, {"log": "theirs\nb\nc\nd\n", "unneeded": "unneeded"})
    run_git(clone, "fetch", "--quiet")
    mover = Mover(owner_harness.client, clone, "app")
    origin.rename(tmp_path / "offline")
    with pytest.raises(UnavailableError, match="partial clone"):
        mover.sync("origin/main")
    (tmp_path / "offline").rename(origin)
    mover.sync("origin/main")
    assert owner_harness.workspace.read("log").text == "ours\ntheirs\nb\nc\nd\n"


def test_rewind_refuses_to_revert_merged_changes_by_default(owner_harness, workspace, mover):
    for index in range(2):
        workspace.write(f"ours{index}", "ours")
        commit_files(owner_harness.path, {f"theirs{index}": "theirs"})
        mover.sync("main")
    workspace.edit("log", "end", "mistake")
    with pytest.raises(
        NoEffectError, match=r"would_revert_merged.*theirs0.*theirs1.*`keep_merged`"
    ):
        mover.rewind(1, operation="rewind")
    head = mover.rewind(1, keep_merged=True, operation="rewind").head
    assert read_files(owner_harness) == {"log": "end", "theirs0": "theirs", "theirs1": "theirs"}
    assert mover.rewind(1, keep_merged=True, operation="rewind").head == head
    with pytest.raises(RejectedError, match="conflict"):
        mover.rewind(2, keep_merged=True, operation="rewind")
    mover.rewind(1, force=True)
    assert read_files(owner_harness) == {"log": "end"}


def test_rewind_crosses_sync_only_when_nothing_merged_is_reverted(owner_harness, workspace, mover):
    workspace.edit("log", "end", "TLS")
    commit_files(owner_harness.path, {})
    mover.sync("main")
    assert mover.rewind(1).kind == "rewind"
    mover.undo()
    commit_files(owner_harness.path, {"log": "TLS"})
    mover.sync("main")
    with pytest.raises(NoEffectError, match="would_revert_merged"):
        mover.rewind(1)


def test_rewind_conflicts_when_merged_change_depends_on_own(owner_harness, workspace, mover):
    workspace.edit("log", "end", "ours")
    squash_into_main(owner_harness)
    commit_files(owner_harness.path, {"log": "theirs"})
    mover.sync("main")
    with pytest.raises(MergeConflictError, match="nothing was rewound"):
        mover.rewind(1, keep_merged=True)


def test_rewind_restores_own_changes_when_earlier_rewind_kept_merged(
    owner_harness, workspace, mover
):
    workspace.edit("log", "end", "ours")
    commit_files(owner_harness.path, {"theirs": "theirs"})
    synced = mover.sync("main").head
    mover.rewind(1, keep_merged=True)
    assert mover.rewind(synced.revision).head.tree == synced.tree
    mover.rewind(1, keep_merged=True)
    assert mover.rewind(2, keep_merged=True).head.tree == synced.tree


def test_rewind_conflicts_when_it_would_restore_markers(owner_harness, workspace, mover):
    workspace.edit("log", "end", "ours")
    commit_files(owner_harness.path, {"log": "theirs"})
    synced = mover.sync("main", markers=True).head
    workspace.write("log", "resolved", expect="any")
    with pytest.raises(MergeConflictError, match="Revision 3 committed conflicts in 'log'"):
        mover.rewind(2, keep_merged=True)
    assert mover.rewind(synced.revision).head.tree == synced.tree


def test_sync_reports_whole_hunk_when_it_overlaps_unresolved_markers(
    owner_harness, workspace, mover
):
    workspace.write("log", "ours\nlast\n", expect="any")
    commit_files(owner_harness.path, {"log": "theirs\nlast\n"})
    mover.sync("main", markers=True)
    commit_files(owner_harness.path, {"log": "theirs\nchanged\n"})
    with pytest.raises(MergeConflictError) as error_info:
        mover.sync("main")
    assert "changed" in error_info.value.details


def test_sync_uses_pause_of_caller_when_token_is_passed(owner_harness, workspace, mover):
    workspace.edit("log", "end", "ours")
    commit_files(owner_harness.path, {"theirs": "theirs"})
    token = owner_harness.client.pause("app")
    with pytest.raises(TimedOutError, match="own pause, pass its token as `token`"):
        mover.sync("main", operation="sync", timeout=0.1)
    with pytest.raises(RefusedError, match="busy"):
        mover.sync("main", token="0" * 32)
    head = mover.sync("main", operation="sync", token=token).head
    assert read_files(owner_harness) == {"log": "ours", "theirs": "theirs"}
    assert not owner_harness.client.unpause("app", token).adopted
    assert mover.sync("main", operation="sync", token=token).head == head


def test_mover_returns_after_branch_is_updated(owner_harness, workspace, mover):
    def assert_published(moved):
        assert owner_harness.run_git("rev-parse", "settleq/app") == moved.head.commit

    workspace.edit("log", "end", "ours")
    assert_published(mover.rewind(1))
    assert_published(mover.undo())
    commit_files(owner_harness.path, {"theirs": "theirs"})
    assert_published(mover.sync("main"))
    assert_published(mover.rebase("main", force=True))


def test_undo_is_refused_when_sync_followed_rewind(owner_harness, workspace, mover):
    workspace.edit("log", "end", "ours")
    mover.rewind(1)
    commit_files(owner_harness.path, {"theirs": "theirs"})
    mover.sync("main")
    with pytest.raises(RefusedError, match="no_offer"):
        mover.undo()


@pytest.mark.parametrize("clone_option", ["--bare", "--depth=1"])
def test_sync_follows_squash_in_bare_or_shallow_clone(
    owner_harness, workspace, tmp_path, clone_option
):
    origin, clone = owner_harness.path, tmp_path / "clone" / "app"
    commit_files(origin, {})
    run_git(tmp_path, "clone", "--quiet", clone_option, f"file://{origin}", clone)
    owner_harness.path = clone
    owner_harness.start_owner()
    workspace.edit("log", "end", "one")
    taken_commit = get_head_commit(owner_harness)
    message = run_git(clone, "log", f"main..{taken_commit}")
    squash = run_git(clone, "commit-tree", f"{taken_commit}^{{tree}}", "-p", "main", "-m", message)
    workspace.edit("log", "one", "two")
    Mover(owner_harness.client, clone, "app").sync(squash)
    assert read_files(owner_harness) == {"log": "two"}
