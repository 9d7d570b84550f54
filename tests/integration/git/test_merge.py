"""`merge_commits`, and the settings and attributes that it shares with `git merge`."""

import os

import pytest

from settleq.git.conflict_report import describe_conflicts
from settleq.git.merge import merge_commits
from tests.support.git import commit_files, make_repository, run_git
from tests.support.merges import open_staging


def create_fork(repository, base, ours, theirs):
    """Create `repository`, and return the ids of two commits that change `base` separately."""
    make_repository(repository, base)
    theirs_id = commit_files(repository, theirs, "Theirs")
    run_git(repository, "checkout", "--quiet", "--detach", "HEAD~")
    ours_id = commit_files(repository, ours, "Ours")
    run_git(repository, "branch", "ours")
    run_git(repository, "checkout", "--quiet", "main")
    return ours_id, theirs_id


def merge_file(repository, ours, theirs, path):
    """Return the merged content of `path`, or None after a conflict."""
    with open_staging(repository) as staging:
        result = merge_commits(staging, ours, theirs)
        content = staging.git.read_text("show", f"{result.tree_id}:{path}")
    return content if result.is_clean else None


@pytest.mark.parametrize("source", ["ours", "nested", "bare", "info", "config", "theirs"])
def test_merge_applies_attributes_that_git_would_read(tmp_path, source):
    repository, rule = tmp_path / "app", "log merge=union\n"
    ours, theirs = {"d/log": "a\nours\n"}, {"d/log": "a\ntheirs\n"}
    if source in ("ours", "bare", "nested"):
        ours["d/.gitattributes" if source == "nested" else ".gitattributes"] = rule
    elif source == "theirs":
        theirs[".gitattributes"] = rule
    commit_ids = create_fork(repository, {"d/log": "a\n"}, ours, theirs)
    if source == "bare":
        run_git(tmp_path, "clone", "--quiet", "--bare", repository, repository := tmp_path / "bare")
    elif source == "info":
        (repository / ".git/info/attributes").write_text(rule)
    elif source == "config":
        (tmp_path / "attributes").write_text(rule)
        run_git(repository, "config", "core.attributesFile", "../attributes")
    expected = None if source == "theirs" else "a\nours\ntheirs"
    assert merge_file(repository, *commit_ids, "d/log") == expected


def test_merge_runs_merge_driver_but_no_filter_or_hook(tmp_path):
    repository, witness = tmp_path / "app", tmp_path / "witness"
    base = {"f": "base\n", ".gitattributes": "f merge=keep filter=spy\n"}
    commit_ids = create_fork(repository, base, {"f": "ours\n"}, {"f": "theirs\n"})
    for key, value in {
        "merge.keep.driver": "true",
        "merge.renormalize": "true",
        "filter.spy.required": "true",
        "filter.spy.clean": f"touch {witness}; cat",
        "filter.spy.smudge": f"touch {witness}; cat",
        "core.fsmonitor": f"touch {witness}; false",
    }.items():
        run_git(repository, "config", key, value)
    assert merge_file(repository, *commit_ids, "f") == "ours"
    assert not witness.exists()


def test_merge_conflicts_when_file_is_added_to_renamed_directory(tmp_path):
    repository = tmp_path / "app"
    ours, _ = create_fork(repository, {"old/a": "a"}, {"old/b": "b"}, {})
    run_git(repository, "mv", "old", "new")
    theirs = commit_files(repository, {})
    with open_staging(repository) as staging:
        result = merge_commits(staging, ours, theirs)
    assert (result.is_clean, result.conflicted_paths) == (False, ["new/b"])
    run_git(repository, "config", "merge.directoryRenames", "true")
    assert merge_file(repository, ours, theirs, "new/b") == "b"


def test_describe_conflicts_gives_messages_and_hunks(tmp_path):
    path = os.fsdecode(b"caf\xe9")
    ours, theirs = create_fork(
        tmp_path / "app",
        {path: "same\nbase\n", "image": b"\0base"},
        {path: "same\nours\n", "image": b"\0ours"},
        {path: "same\ntheirs\n", "image": b"\0theirs"},
    )
    with open_staging(tmp_path / "app") as staging:
        result = merge_commits(staging, ours, theirs)
        lines = describe_conflicts(staging, ours, result)
    assert result.conflicted_paths == [path, "image"]
    assert "Cannot merge binary files: image" in "\n".join(lines)
    hunk = ["<<<<<<< HEAD", "ours", "=======", "theirs", ">>>>>>> MERGE_HEAD"]
    assert lines[-6:] == [f"{path}:2:", *hunk]
