"""Merging the head into a checkout: conflicts, local work, concurrent saves and foreign targets."""

import pytest

from settleq import NoEffectError, SetupError, UnavailableError, Workspace
from settleq.checkout import update, working_tree
from settleq.checkout.repository import lock_repository
from settleq.checkout.service import update_checkout
from tests.support.checkout import LINES, get_status, replace_text, write_files
from tests.support.git import assert_fsck_passes, commit_files, make_repository, run_git
from tests.support.waiting import wait_until


def test_checkout_keeps_commits_staged_changes_and_edits_apart(harness, root):
    commit_files(root, {"a.txt": LINES.replace("line 5", "committed")}, "Local")
    replace_text(root / "a.txt", "line 10", "staged")
    run_git(root, "add", "a.txt")
    replace_text(root / "a.txt", "line 15", "edited")
    write_files(root, {"untracked": "u"})
    make_repository(root / "nested", {"n": "n"})
    harness.workspace.edit("a.txt", "line 20", "theirs")
    harness.workspace.rename("src", "lib")

    for revision, last_line in ((None, "theirs"), (1, "line 20")):
        assert harness.update(root, revision).skipped == {}
        assert get_status(root) == ["MM a.txt", "?? nested/", "?? untracked"]
        committed = LINES.replace("line 5", "committed").replace("line 20", last_line)
        assert run_git(root, "show", "HEAD:a.txt") + "\n" == committed
        assert run_git(root, "show", ":a.txt") + "\n" == committed.replace("line 10", "staged")
        assert "edited" in (root / "a.txt").read_text()
        assert (root / "src").exists() == (revision == 1)
    assert harness.submit(root, "a.txt").sent == ["a.txt"]
    assert "theirs" in harness.read_text("a.txt")
    assert_fsck_passes(root)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"logo.png": b"\0ours"}, {"logo.png": b"\0theirs"}),
        ({"a.txt": None}, {"a.txt": "theirs"}),
        ({"a.txt": "ours"}, {"a.txt": None}),
        ({"a.txt": None, "ours": LINES}, {"a.txt": None, "theirs": LINES}),
        ({"x": "ours"}, {"x/y": "theirs"}),
        ({"src/new": "ours"}, {"src/b.py": None, "lib/b.py": LINES.upper()}),
    ],
    ids=["binary", "delete", "modify", "rename", "directory", "directory-rename"],
)
def test_conflict_remedy_leads_to_submit(harness, root, ours, theirs):
    write_files(other := harness.create_checkout("other"), theirs)
    harness.submit(other)
    write_files(root, ours)

    with pytest.raises(NoEffectError, match="Run `settleq checkout"):
        harness.submit(root)
    conflicts = harness.update(root).conflicts
    assert conflicts == harness.update(root).conflicts != []
    with pytest.raises(NoEffectError, match="unresolved conflicts"):
        harness.submit(root)
    write_files(root, {conflicts[-1]: "resolved"})
    run_git(root, "add", "--all")
    harness.submit(root)

    assert (harness.read_text(conflicts[-1]), get_status(root)) == ("resolved", [])


def test_submit_refuses_markers_until_they_are_removed(harness, root):
    for path, line in (("a.txt", "line 5"), ("src/b.py", "LINE 5")):
        harness.workspace.edit(path, line, "theirs")
        replace_text(root / path, line, "ours")
    assert harness.update(root).conflicts == ["a.txt", "src/b.py"]
    assert "<<<<<<< settleq/local\nours\n=======\ntheirs\n" in (root / "a.txt").read_text()

    write_files(root, {"new.txt": "n"})
    harness.submit(root, "new.txt")
    assert get_status(root) == ["UU a.txt", "UU src/b.py"]
    replace_text(root / "a.txt", "line 20", "edited")
    run_git(root, "add", "src/b.py")
    with pytest.raises(NoEffectError, match=r"conflicts in 'a\.txt', 'src/b\.py'"):
        harness.submit(root)

    write_files(root, {"a.txt": "resolved", "src/b.py": "resolved"})
    assert harness.submit(root).sent == ["a.txt", "src/b.py"]
    assert get_status(root) == []


def test_checkout_keeps_ignored_files_and_never_follows_symlinks(harness, root, tmp_path):
    (tmp_path / "outside").mkdir()
    (root / "link.log").symlink_to(tmp_path / "outside")
    write_files(root, {"file.log": "ours", "directory.log/x": "ours"})
    replace_text(root / "a.txt", "line 5", "ours")
    harness.workspace.rename("a.txt", "file.log")
    for path in ("link.log/x", "directory.log", "free.log"):
        harness.workspace.write(path, "theirs")

    assert list(harness.update(root).skipped) == [
        "a.txt",
        "directory.log",
        "file.log",
        "link.log/x",
    ]
    assert list((tmp_path / "outside").iterdir()) == []
    assert (root / "file.log").read_text() == (root / "directory.log/x").read_text() == "ours"
    assert harness.submit(root, dry_run=True).sent == ["file.log"]

    write_files(root, dict.fromkeys(["file.log", "link.log", "directory.log/x"]))
    assert harness.update(root).skipped == {}
    assert (root / "file.log").read_text() == LINES.replace("line 5", "ours")


@pytest.mark.parametrize(
    ("module", "function_name", "can_exchange"),
    [
        (update, "plan_updates", True),
        (update, "WorkingTreeWriter", True),
        (working_tree, "exchange_paths", True),
        (update, "WorkingTreeWriter", False),
    ],
)
def test_checkout_merges_file_when_saved_during_update(
    harness, root, monkeypatch, module, function_name, can_exchange
):
    harness.workspace.edit("a.txt", "line 1\n", "theirs\n")
    function = getattr(module, function_name)

    def save_and_call(*arguments):
        monkeypatch.setattr(module, function_name, function)
        replace_text(root / "a.txt", "line 20", "ours 20")
        return function(*arguments)

    monkeypatch.setattr(module, function_name, save_and_call)
    monkeypatch.setattr(working_tree, "supports_exchange", lambda *_: can_exchange)

    assert harness.update(root).skipped == {}
    expected = LINES.replace("line 1\n", "theirs\n").replace("line 20", "ours 20")
    assert ((root / "a.txt").read_text(), get_status(root)) == (expected, [" M a.txt"])


def test_checkout_skips_file_when_open_for_writing(harness, root):
    replace_text(root / "a.txt", "line 10", "ours")
    (root / "a.txt").rename(root / "moved.txt")
    harness.workspace.edit("a.txt", "line 1\n", "theirs\n")
    with (root / "moved.txt").open("a") as file:
        assert list(harness.update(root).skipped) == ["moved.txt"]
        file.write("appended\n")
    harness.submit(root)
    expected = LINES.replace("line 1\n", "theirs\n").replace("line 10", "ours") + "appended\n"
    assert harness.read_text("moved.txt") == expected


def test_checkout_writes_files_by_new_attributes(harness, root):
    write_files(
        other := harness.create_checkout("other"),
        {".gitattributes": "*.bat eol=crlf", "a.bat": "a\n"},
    )
    harness.submit(other)
    harness.update(root)
    assert ((root / "a.bat").read_bytes(), get_status(root)) == (b"a\r\n", [])
    harness.workspace.edit("a.bat", "a", "b")
    harness.update(root)
    assert (root / "a.bat").read_bytes() == b"b\r\n"


def test_checkout_refuses_foreign_directories_and_leaves_outer_repository(harness, tmp_path):
    outer = make_repository(tmp_path / "outer", {"directory/file": "f"})
    index = (outer / ".git/index").read_bytes()
    for directory in (outer, outer / "directory", harness.repository):
        with pytest.raises(SetupError, match="directory"):
            harness.update(directory)
    assert [path.name for path in (outer / "directory").iterdir()] == ["file"]

    write_files(root := harness.create_checkout("outer/inner"), {"new.txt": "n"})
    assert harness.submit(root).sent == ["new.txt"]
    assert (outer / ".git/index").read_bytes() == index
    with pytest.raises(SetupError, match="is a checkout of workspace"):
        update_checkout(Workspace("another", harness.client), root)


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_commands_refuse_another_repository_of_same_name(harness, root, deployment, tmp_path):
    name = harness.workspace.name
    deployment.start_worker()
    repository = make_repository(tmp_path / "second" / name, {"a.txt": LINES})
    deployment.spawn("-m", "settleq", "owner", repository).wait_for_log("Serving")
    for arguments in (("checkout", name, root), ("submit", root)):
        completed = deployment.run_cli(*arguments)
        assert (completed.returncode, "checkout of the repository" in completed.stderr) == (2, True)


def test_follow_updates_and_holds_no_lock_when_idle(harness, tmp_path):
    root = tmp_path / "work"
    arguments = ("checkout", harness.workspace.name, root, "--follow")
    process = harness.deployment.spawn("-m", "settleq", *arguments).wait_for_log("Revision 1")
    write_files(root, {"ours.txt": "o"})
    harness.submit(root)
    harness.workspace.write("theirs.txt", "t")
    wait_until((root / "theirs.txt").exists)
    process.kill()

    with lock_repository(root, 10), pytest.raises(UnavailableError, match="Another checkout"):
        lock_repository(root, 0.01).__enter__()
