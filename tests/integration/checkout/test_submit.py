"""What a submit sends, what it refuses, and the state in which it leaves Git."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from settleq import File, NoEffectError, RefusedError, RejectedError, SetupError
from settleq.checkout import submit
from tests.support.checkout import LINES, get_status, replace_text, write_files
from tests.support.git import assert_fsck_passes, commit_files, make_repository, run_git


def test_submit_sends_local_commits_and_files_as_one_commit(harness, root):
    commit_files(root, {"committed.txt": "c"})
    write_files(root, {"a.txt": None, "new.bin": b"\0\xff", "debug.log": "ignored"})
    (root / "link").symlink_to("src")

    result = harness.submit(root, message="Change")

    assert result.sent == ["a.txt", "committed.txt", "link", "new.bin"]
    assert (result.change.revision, get_status(root)) == (2, [])
    assert run_git(root, "log", "--format=%H %s").startswith(f"{result.change.commit} Change\n")
    assert harness.submit(root).change is None
    assert_fsck_passes(root)


def test_submit_sends_no_content_for_moves_and_modes(harness, root, monkeypatch):
    (root / "src").rename(root / "lib")
    (root / "logo.png").rename(root / "lib/logo.png")
    (root / "a.txt").chmod(0o755)
    monkeypatch.setattr(submit.Submitter, "_read_contents", lambda *_: pytest.fail("It was read."))

    harness.submit(root)

    assert harness.get_head().tree == run_git(root, "write-tree")
    assert harness.list_paths() == [".gitignore", "a.txt", "lib/b.py", "lib/logo.png"]


def test_submit_sends_nothing_when_one_path_is_invalid(harness, root):
    write_files(root, {"aux.c": "x", "valid.txt": "x"})
    with pytest.raises(RejectedError, match=r"aux\.c"):
        harness.submit(root)
    assert (harness.get_head().revision, get_status(root)) == (1, ["?? aux.c", "?? valid.txt"])


def test_submit_reads_pathspecs_from_subdirectory_and_keeps_other_work(harness, root):
    run_git(root, "rm", "-q", "src/b.py")
    commit_files(root, {"committed.txt": "c"})
    write_files(root, {"a.txt": "staged"})
    run_git(root, "add", "a.txt")
    write_files(root, {"a.txt": "edited", "src/c.py": "c", "src/d.py": "d", "src/x.log": "x"})

    for pathspec in ("missing", "x.log", "../../outside", ""):
        with pytest.raises(SetupError, match="Nothing was sent"):
            harness.submit(root / "src", "c.py", pathspec)
    result = harness.submit(root / "src", "b.py", "*.py", ":!d.py")

    assert result.sent == ["src/b.py", "src/c.py"]
    assert get_status(root) == ["MM a.txt", "?? src/d.py"]
    assert run_git(root, "show", ":a.txt") == "staged"
    assert harness.submit(root / "src").sent == ["a.txt", "committed.txt", "src/d.py"]


def test_submit_keeps_staged_version_when_file_is_not_sent(harness, root):
    write_files(root, {"a.txt": "staged"})
    run_git(root, "add", "a.txt")
    write_files(root, {"a.txt": LINES, "new.txt": "new"})
    assert harness.submit(root).sent == ["new.txt"]
    assert get_status(root) == ["MM a.txt"]


def test_submit_refuses_nested_repository_until_it_is_submodule(harness, root):
    (root / "empty").mkdir()
    run_git(root / "empty", "init", "-q")
    with pytest.raises(NoEffectError, match="nested Git repository at 'empty'"):
        harness.submit(root)
    write_files(root, {".gitignore": "empty\n"})
    nested = make_repository(root / "vendor", {"secret": "s"})
    with pytest.raises(NoEffectError, match="nested Git repository at 'vendor'"):
        harness.submit(root)
    with pytest.raises(SetupError, match="not a checkout"):
        harness.submit(nested)

    run_git(root, "submodule", "add", "https://example.invalid/vendor.git", "vendor")
    assert harness.submit(root).sent == [".gitignore", ".gitmodules", "vendor"]
    other = harness.create_checkout("other")
    assert (list((other / "vendor").iterdir()), get_status(other)) == ([], [])

    # A pointer that another agent has moved is never moved back.
    run_git(other, "update-index", "--cacheinfo", f"160000,{'1' * 40},vendor")
    assert harness.submit(other).sent == ["vendor"]
    assert "1" * 40 in harness.update(root).skipped["vendor"]
    assert harness.submit(root).sent == []


def test_submit_refuses_repository_in_tracked_directory(harness, root):
    run_git(root / "src", "init", "-q")
    commit_files(root / "src", {"secret": "s"})
    with pytest.raises(NoEffectError, match="nested Git repository at 'src'"):
        harness.submit(root)


def test_submit_merges_edits_modes_and_renames(harness, root):
    harness.workspace.edit("a.txt", "line 1\n", "theirs\n")
    harness.workspace.patch([File("a.txt", harness.read_text("a.txt"), True, "any")])
    harness.workspace.rename("src/b.py", "src/c.py")
    replace_text(root / "a.txt", "line 20", "ours")
    replace_text(root / "src/b.py", "LINE 5", "OURS")

    assert harness.submit(root).sent == ["a.txt", "src/c.py"]
    assert get_status(root) == []
    replace_text(root / "a.txt", "ours", "ours again")
    harness.submit(root)

    merged = harness.workspace.read("a.txt")
    assert merged.executable
    assert merged.text == LINES.replace("line 1\n", "theirs\n").replace("line 20", "ours again")
    assert "OURS" in harness.read_text("src/c.py")
    assert harness.update(root).skipped == {}
    assert (run_git(root, "rev-parse", "HEAD"), get_status(root)) == (harness.get_head().commit, [])


def test_submit_reverts_nothing_when_branch_is_behind(harness, root):
    run_git(root, "branch", "old")
    harness.workspace.write("theirs.txt", "t")
    harness.update(root)
    run_git(root, "switch", "-q", "old")
    write_files(root, {"ours.txt": "o"})
    assert harness.submit(root).sent == ["ours.txt"]


def test_submit_applies_each_change_when_checkouts_race_for_one_file(harness):
    roots = [harness.create_checkout(f"work-{index}") for index in range(3)]
    for index, root in enumerate(roots):
        replace_text(root / "a.txt", f"line {5 * index + 2}\n", "edited\n")
    with ThreadPoolExecutor() as executor:
        list(executor.map(harness.submit, roots))
    assert (harness.read_text("a.txt").count("edited"), harness.get_head().revision) == (3, 4)


def test_submit_adopts_operation_when_its_first_attempt_lost_race(harness, root, monkeypatch):
    other = harness.create_checkout("other")
    save_pending_submit = submit.save_pending_submit

    def edit_and_save(*arguments):
        monkeypatch.setattr(submit, "save_pending_submit", save_pending_submit)
        harness.workspace.edit("a.txt", "line 1\n", "theirs\n")
        return save_pending_submit(*arguments)

    monkeypatch.setattr(submit, "save_pending_submit", edit_and_save)
    for directory in (root, other):
        replace_text(directory / "a.txt", "line 20", "ours")
    commit = harness.submit(root, operation_id="task").change.commit

    for directory in (root, other):
        retry = harness.submit(directory, operation_id="task")
        assert (retry.change.commit, retry.change.adopted, retry.unsent) == (commit, True, {})
    write_files(root, {"later.txt": "l"})
    assert list(harness.submit(root, operation_id="task").unsent) == ["later.txt"]
    assert harness.get_head().commit == commit


def test_submit_refuses_moved_head_when_if_head(harness, root):
    write_files(root, {"one.txt": "1"})
    harness.submit(root, if_head=True)
    harness.workspace.write("theirs.txt", "t")
    write_files(root, {"two.txt": "2"})
    with pytest.raises(RefusedError, match="stale_base"):
        harness.submit(root, if_head=True, operation_id="task")
    harness.update(root)
    assert harness.submit(root, if_head=True, operation_id="task").change.revision == 4


def test_command_line_prints_dry_run_and_json(harness, tmp_path):
    run_cli, root = harness.deployment.run_cli, tmp_path / "new/work"
    checked_out = run_cli("checkout", harness.workspace.name, root, "--json")
    assert json.loads(checked_out.stdout) == {
        "revision": 1,
        "updated": 4,
        "skipped": {},
        "conflicts": [],
    }
    write_files(root, {"new.txt": "n"})
    assert run_cli("submit", root, "--dry-run").stdout == "new.txt\n"
    assert (harness.get_head().revision, get_status(root)) == (1, ["?? new.txt"])
    assert json.loads(run_cli("submit", root, "--json").stdout)["sent"] == ["new.txt"]

    write_files(root, {os.fsdecode(b"\xff"): "n"})
    assert run_cli("submit", root, "--json").returncode == 1
    assert "not a checkout" in run_cli("submit", tmp_path).stderr
