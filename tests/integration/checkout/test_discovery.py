"""Which directories become a checkout, and what happens to the files that they already have."""

import re

import pytest

from settleq import NoEffectError, SetupError
from tests.support.checkout import LINES, get_status, write_files
from tests.support.git import make_repository, run_git


def test_checkout_keeps_existing_files_as_local_changes(harness, tmp_path):
    root = make_repository(tmp_path / "outer", {"file": "f"}) / "work"
    write_files(root, {"a.txt": LINES, "src/new.py": "n", "run.log": "l"})
    assert harness.update(root).skipped == {}
    assert get_status(root) == ["?? src/new.py"]
    assert harness.submit(root).sent == ["src/new.py"]
    assert (root / "run.log").read_text() == "l"


def test_checkout_skips_existing_paths_when_they_differ(harness, tmp_path):
    root, outside_directory = tmp_path / "work", tmp_path / "outside"
    write_files(root, {"a.txt": "ours\n", "logo.png/file": "ours"})
    outside_directory.mkdir()
    (root / "src").symlink_to(outside_directory)

    assert list(harness.update(root).skipped) == ["a.txt", "logo.png", "src"]
    assert ((root / "a.txt").read_text(), list(outside_directory.iterdir())) == ("ours\n", [])
    with pytest.raises(NoEffectError, match=r"conflicts with your changes to 'a\.txt'"):
        harness.submit(root)

    write_files(root, {"src": None, "logo.png/file": None})
    assert harness.update(root).conflicts == ["a.txt"]
    assert get_status(root) == ["AA a.txt"]
    assert "<<<<<<< settleq/local\nours\n" in (root / "a.txt").read_text()


def test_checkout_refuses_home_and_git_directories(harness, tmp_path, monkeypatch):
    write_files(home_directory := tmp_path / "users/agent", {".netrc": "secret"})
    monkeypatch.setenv("HOME", str(home_directory))
    run_git(tmp_path, "init", "-q", "--bare", "bare")
    for directory, message in (
        (home_directory, "home directory"),
        (home_directory.parent, "home directory"),
        (tmp_path / "bare", "another Git repository"),
        (harness.repository / ".git/refs", "another Git repository"),
    ):
        with pytest.raises(SetupError, match=message):
            harness.update(directory)
        assert not (directory / ".git").exists()


def test_commands_print_correct_command_when_directory_is_wrong(harness, root):
    command = f"`settleq checkout {harness.workspace.name} {root}`"
    with pytest.raises(SetupError, match=re.escape(command)):
        harness.update(root / "src")
    with pytest.raises(SetupError, match=re.escape(f"`settleq submit {root / 'src'} b.py`")):
        harness.submit(root / "src/b.py")
    with pytest.raises(SetupError, match="missing does not exist"):
        harness.submit(root / "missing")
