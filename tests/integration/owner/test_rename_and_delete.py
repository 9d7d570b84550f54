"""`Rename` and `Delete`, compared with what Git does."""

import os

import pytest

from settleq import ArgumentError
from settleq.owner.commit_builder import validate_recovery_commit
from tests.support.commit_builder import CommitBuilderHarness
from tests.support.git import make_repository, run_git

FILES = {
    ".gitattributes": "*.png filter=lfs\n/models/** filter=lfs\n",
    "a.txt": "a\n",
    "models/weights": "pointer\n",
    "src/.gitattributes": "secret filter=crypt\n",
    "src/Makefile": "",
    "src/makefile": "",
    "src/deep/data": b"\0\xff",
    "src/logo.png": "pointer\n",
    "src/run 10:30\t.txt": "odd name\n",
    "src/secret": "ciphertext",
}
SUBMODULE_PATHS = {"top": "top", "a.b c": "vendor/a b", "other name": "vendor/deep/c"}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    path = make_repository(tmp_path_factory.mktemp("rename") / "app", FILES)
    (path / "src/link").symlink_to("deep/data")
    (path / "src" / os.fsdecode(b"caf\xe9")).write_text("#!/bin/sh\n")
    (path / "src/Makefile").chmod(0o755)
    run_git(path, "add", "-A")
    run_git(path, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor/module")
    run_git(path, "commit", "-qm", "Add entries of every kind")
    return CommitBuilderHarness(path)


def build_options(path, to=None, **args):
    if to is None:
        return {"tool": "Delete", "args": {"path": path, "expect": "any"} | args}
    return {"tool": "Rename", "args": {"path": path, "to": to} | args}


def write_tree_after(builder, *git_arguments, **options):
    """Return the tree that the Git command leaves in the index, and then restore the repository."""
    run_git(builder.path, *git_arguments, **options)
    tree_id = run_git(builder.path, "write-tree")
    run_git(builder.path, "reset", "-q", "--hard")
    return tree_id


@pytest.mark.parametrize(
    ("path", "to"),
    [("src", "lib"), ("src", "SRC"), ("src/deep", "b"), ("src/link", "link"), ("a.txt", "src/a")],
)
def test_rename_builds_same_tree_as_git(builder, path, to):
    candidate = builder.build_candidate({}, **build_options(path, to))
    assert candidate.tree == write_tree_after(builder, "mv", path, to)
    diff = candidate.result["diff"].encode()
    assert candidate.tree == write_tree_after(builder, "apply", "--cached", input=diff)
    title = run_git(builder.path, "show", "-s", "--format=%s", candidate.commit)
    assert title == f"Rename {path} to {to}"


@pytest.mark.parametrize("path", ["src", "src/deep/data", "src/link", "models"])
def test_delete_builds_same_tree_as_git(builder, path):
    expect = run_git(builder.path, "rev-parse", f"HEAD:{path}")
    candidate = builder.build_candidate({}, **build_options(path, expect=expect))
    assert candidate.tree == write_tree_after(builder, "rm", "-qr", "--cached", path)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (build_options("src", expect=None), "expect_required"),
        (build_options("src", expect="0" * 40), "file_changed"),
        (build_options("missing", expect=None), "not_found"),
        (build_options("missing", "b"), "not_found"),
        (build_options("src", "src"), "bad_path"),
        (build_options("src", "src/inner"), "directory"),
        (build_options("src", "models"), "file_changed"),
        (build_options("src", "MODELS"), "name_collision"),
        (build_options("src", "a.txt/src"), "not_a_directory"),
        (build_options("src", "/".join("d" * 64)), "too_large"),
        (build_options("src/deep", "new/.gitattributes"), "reserved_path"),
        (build_options("src/link", ".gitignore"), "reserved_path"),
        (build_options("src/link", ".gitmodules"), "reserved_path"),
        (build_options("models", "other"), "filtered_path"),
        (build_options("a.txt", "a.png"), "filtered_path"),
        (build_options("src/secret", "secret"), "filtered_path"),
    ],
)
def test_tool_fails_when_result_would_be_unsafe(builder, options, code):
    assert builder.find_error_code({}, **options) == code


def test_recovery_commit_may_change_only_files_under_admitted_directories(builder):
    admitted = builder.build_work({}, **build_options("src", "lib")).admitted
    moved, other = (builder.build_candidate({}, **build_options("src", to)) for to in ("lib", "x"))
    assert validate_recovery_commit(builder.path, moved.commit, admitted).tree == moved.tree
    with pytest.raises(ArgumentError, match="changes only the admitted paths"):
        validate_recovery_commit(builder.path, other.commit, admitted)


@pytest.fixture(scope="module")
def superproject(tmp_path_factory):
    gitmodules = "".join(
        f'[submodule "{name}"]\n\tpath = {path}\n\turl = ../{number}.git # Keep this.\n'
        for number, (name, path) in enumerate(SUBMODULE_PATHS.items())
    )
    path = make_repository(tmp_path_factory.mktemp("super") / "app", {".gitmodules": gitmodules})
    for submodule_path in (*SUBMODULE_PATHS.values(), "unlisted"):
        run_git(path, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},{submodule_path}")
    run_git(path, "commit", "-qm", "Add submodules")
    run_git(path, "reset", "-q", "--hard")
    return CommitBuilderHarness(path)


@pytest.mark.parametrize(
    ("path", "to"),
    [("top", "new;é"), ("vendor", "lib"), ("unlisted", "b"), ("top", None), ("vendor", None)],
)
def test_submodule_change_builds_same_tree_as_git(superproject, path, to):
    options = build_options(path, to)
    candidate = superproject.build_candidate({}, **options)
    git_arguments = ("mv", path, to) if to else ("rm", "-qr", path)
    assert candidate.tree == write_tree_after(superproject, *git_arguments)
    admitted = superproject.build_work({}, **options).admitted
    assert validate_recovery_commit(superproject.path, candidate.commit, admitted)


def test_rename_fails_when_fsck_would_reject_submodule_path(superproject):
    assert superproject.find_error_code({}, **build_options("top", "-x")) == "reserved_path"
