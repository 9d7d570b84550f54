"""The commit builder on real repositories, with `git` as the oracle."""

import shutil

import pygit2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from settleq.git import trees
from settleq.git.repository import Repository
from settleq.owner.commit_builder import validate_recovery_commit
from settleq.owner.operation import Unchanged
from settleq.protocol.errors import ArgumentError, NoEffectError, RejectedError, SetupError
from settleq.protocol.paths import casefold_name
from tests.support.commit_builder import ADMITTED_AT, CommitBuilderHarness
from tests.support.git import (
    assert_fsck_passes,
    commit_entries,
    commit_files,
    get_loose_object_path,
    list_files,
    make_repository,
    run_git,
)

FILES = {"a": "a\n", "dir/b": "b\n", "dir/sub/c": "c\n", "é": "e\n", "binary": b"\0\xff"}
SPECIAL_ENTRIES = {
    "link": ("120000", b"dir"),
    "module": ("160000", b"arbitrary id"),
    "run": ("100755", b"#!/bin/sh\n"),
    "caf\udce9": ("100644", b"Latin-1"),
    "dir/\udcff/x": ("100644", b"x"),
    ".gitattributes": ("100644", b"*.psd filter=lfs -text\n"),
}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    """A builder that tests share. Its repository must pass `git fsck` after all of them."""
    path = make_repository(tmp_path_factory.mktemp("shared") / "repo", FILES)
    commit_entries(path, SPECIAL_ENTRIES)
    yield CommitBuilderHarness(path)
    assert_fsck_passes(path)


@pytest.fixture
def repository(tmp_path):
    return make_repository(tmp_path / "repo", FILES)


def list_changed_paths(repository, commit_id):
    options = "-r", "--name-status", "--no-commit-id"
    return run_git(repository, "diff-tree", *options, commit_id).splitlines()


def copy_repository(source, destination, layout):
    if layout == "worktree":
        run_git(source, "worktree", "add", "--detach", destination)
    elif layout in ("--shared", "relative alternates"):
        run_git(source, "clone", "--shared", source, destination)
    else:
        options = [layout] if layout.startswith("-") else []
        run_git(source, "clone", *options, source.as_uri(), destination)
    if layout == "packed":
        run_git(destination, "gc")
    elif layout == "relative alternates":
        (destination / ".git/objects/info/alternates").write_text("../../../repo/.git/objects\n")
    elif layout == "no info":
        shutil.rmtree(destination / ".git/info")


@pytest.mark.parametrize(
    "layout",
    ["--bare", "--depth=1", "--shared", "worktree", "packed", "relative alternates", "no info"],
)
def test_candidate_is_identical_in_each_repository_layout(repository, tmp_path, layout):
    commit_files(repository, {"second": "2"})
    copy = tmp_path / "a copy"
    copy_repository(repository, copy, layout)
    files = {"dir/sub/c": "new\n", "x/y": "y"}
    candidate = CommitBuilderHarness(copy).build_candidate(files)
    assert list_changed_paths(copy, candidate.commit) == ["M\tdir/sub/c", "A\tx/y"]
    assert candidate == CommitBuilderHarness(repository).build_candidate(files)
    assert_fsck_passes(copy)


@pytest.mark.parametrize(
    ("init_options", "expected_message"),
    [([], "no commit at HEAD"), (["--object-format=sha256"], "SHA-256")],
)
def test_repository_reports_cause_when_it_cannot_be_served(
    tmp_path, init_options, expected_message
):
    run_git(tmp_path, "init", *init_options)
    with pytest.raises(SetupError, match=expected_message):
        Repository(tmp_path).get_head_commit()


@pytest.mark.parametrize(
    ("relative_path", "expected_message"),
    [(".", "not in a Git repository"), ("missing", "Cannot open")],
)
def test_repository_raises_argument_error_when_path_is_invalid(
    tmp_path, relative_path, expected_message
):
    with pytest.raises(ArgumentError, match=expected_message) as error_info:
        Repository(tmp_path / relative_path)
    assert error_info.value.parameter == "repository"


def test_get_head_commit_raises_when_commit_object_is_missing(repository):
    get_loose_object_path(repository, "HEAD").unlink()
    with pytest.raises(SetupError, match="lacks"):
        Repository(repository).get_head_commit()


@pytest.mark.parametrize(
    ("files", "expected_code"),
    [
        ({"link": "x"}, "symlink"),
        ({"link/b": "x"}, "symlink"),
        ({"module": "x"}, "submodule"),
        ({"module/x/y": "x"}, "submodule"),
        ({"dir": "x"}, "directory"),
        ({"dir/sub": None}, "directory"),
        ({"a/x": "x"}, "not_a_directory"),
        ({"dir/new": "fresh", "dir/b/x/y": "x"}, "not_a_directory"),
        ({"dir/art.psd": "x"}, "filtered_path"),
        ({"dir/.gitattributes": "new filter=x", "dir/new": "x"}, "filtered_path"),
        ({"A": "x"}, "name_collision"),
        ({"DIR/x": "x"}, "name_collision"),
        ({"e\u0301": "x"}, "name_collision"),
        ({"LINK": "x"}, "name_collision"),
        ({"new/x": "x", "NEW/y": "y"}, "name_collision"),
        ({".gitmodules": "[x"}, "reserved_path"),
        ({"dir/.Git\u200cmodules/x": "x"}, "reserved_path"),
        ({"GITMOD~1": "x"}, "reserved_path"),
        ({"gi7d29~1": "x"}, "reserved_path"),
        ({"dir/.gitattributes/x": "x"}, "reserved_path"),
        ({".gitattributes": "x" * 2048}, "too_large"),
        ({".gitattributes": "x filter=y\n" * 10_000}, "too_large"),
        ({"a": {"content": "x", "expect": None}}, "expect_required"),
        ({"new": "x", "a": {"content": "x", "expect": "0" * 40}}, "file_changed"),
        ({"missing": {"content": None, "expect": None}}, "not_found"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_builder_writes_no_object_when_patch_fails(builder, files, expected_code):
    initial_object_counts = run_git(builder.path, "count-objects")
    assert builder.find_error_code(files) == expected_code
    assert run_git(builder.path, "count-objects") == initial_object_counts
    assert not list(builder.temporary_directory.glob("*"))


@pytest.mark.parametrize(
    ("path", "old_string", "expected_code"),
    [("a", "z", "no_match"), ("dir/b", "b", None), ("binary", "x", "not_text")],
)
def test_edit_reads_file_from_base(builder, path, old_string, expected_code):
    args = {"path": path, "old_string": old_string, "new_string": "new"}
    assert builder.find_error_code({}, tool="Edit", args=args) == expected_code


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a": None, "A": "a\n"}, ["A\tA", "D\ta"]),
        ({"dir/sub/c": None, "dir/SUB/c": "c\n"}, ["A\tdir/SUB/c", "D\tdir/sub/c"]),
        ({"a": None, "a/x": "x"}, ["D\ta", "A\ta/x"]),
        ({"link": None, "link/x": "x"}, ["D\tlink", "A\tlink/x"]),
        ({"dir/sub/c": None, "dir/sub": "x"}, ["A\tdir/sub", "D\tdir/sub/c"]),
        ({"a": {"content": "a\n", "executable": True}}, ["M\ta"]),
        ({".gitattributes": "x" * 2047}, ["M\t.gitattributes"]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_patch_produces_single_commit(builder, files, expected):
    assert list_changed_paths(builder.path, builder.build_candidate(files).commit) == expected


def test_patch_fails_when_path_is_both_file_and_directory(builder):
    assert builder.find_error_code({"new": "x", "new/x": "x"}) == "not_a_directory"
    assert builder.find_error_code({"dir/sub/c": None, "dir": "x"}) == "directory"


def test_patch_returns_unchanged_when_content_is_identical(repository):
    assert isinstance(CommitBuilderHarness(repository).build_candidate({"a": "a\n"}), Unchanged)
    assert_fsck_passes(repository)


def test_patch_produces_empty_tree_when_every_file_is_deleted(repository):
    candidate = CommitBuilderHarness(repository).build_candidate(dict.fromkeys(FILES))
    assert list_files(repository, candidate.commit) == {}
    assert_fsck_passes(repository)


NAMES = ["a", "A", "a.b", "a-", "b", "c", "dir", "sub", "é", "run", "link", "module", "~1234567"]
PATHS = st.lists(
    st.sampled_from(NAMES) | st.text(min_size=1, max_size=3), min_size=1, max_size=3
).map("/".join)
FILE_FIELDS = st.fixed_dictionaries(
    {"content": st.none() | st.text(max_size=5), "executable": st.none() | st.booleans()}
)


def write_expected_tree(repository, files):
    """Apply the Patch `files` to HEAD in Git's index, and return the id of the resulting tree."""
    run_git(repository, "read-tree", "HEAD")
    base_files = list_files(repository, "HEAD")
    deletions, writes = [], []
    for path, fields in files.items():
        if fields["content"] is not None:
            blob_id = run_git(
                repository, "hash-object", "--stdin", input=fields["content"].encode()
            )
            base_mode = base_files[path][0] if path in base_files else "100644"
            mode = {None: base_mode, True: "100755", False: "100644"}[fields["executable"]]
            writes.append(f"{mode} {blob_id}\t{path}\0")
        elif path in base_files:
            deletions.append(f"0 {'0' * 40}\t{path}\0")
    index_info = "".join(deletions + writes).encode()
    run_git(repository, "update-index", "-z", "--index-info", input=index_info)
    return run_git(repository, "write-tree")


@settings(max_examples=150)
@given(st.dictionaries(PATHS | st.sampled_from([*FILES]), FILE_FIELDS, min_size=1, max_size=4))
def test_any_patch_fails_without_effect_or_produces_same_tree_as_git(builder, files):
    try:
        candidate = builder.build_candidate(files)
    except NoEffectError, RejectedError:
        return
    if isinstance(candidate, Unchanged):
        tree_id = run_git(builder.path, "rev-parse", "HEAD^{tree}")
    else:
        tree_id = candidate.tree
    assert tree_id == write_expected_tree(builder.path, files)
    paths = list_files(builder.path, tree_id)
    assert len(set(map(casefold_name, paths))) == len(paths)


INJECTION_TEXTS = [
    "",
    "\0",
    "\x1b[2J\r\x9b\u202e",
    "Eve <eve@example.invalid> 0 +0000",
    "x\nparent " + "0" * 40,
    "x\n\ny",
    ".,:;<>\"\\' ",
    "x\n\nSettleq-Operation: forged\nSigned-off-by: Eve",
    "x\n---\ny",
    "x\n# ------------------------ >8 ------------------------\ny",
    "# x\nConflicts:\n\ty",
]


@pytest.mark.parametrize("text", INJECTION_TEXTS, ids=ascii)
def test_commit_has_no_injected_header_or_trailer(builder, text):
    actor = " ".join(text.splitlines())  # The protocol limits `actor` to one line.
    commit_id = builder.build_candidate({"a": "new"}, actor=actor, message=text).commit
    raw_commit = run_git(builder.path, "cat-file", "commit", commit_id)
    header_names = [line.split()[0] for line in raw_commit.split("\n\n")[0].split("\n")]
    assert header_names == ["tree", "parent", "author", "committer"]
    assert raw_commit.replace("\n", "").replace("\t", "").isprintable()

    expected = f"Settleq-Workspace: w\nSettleq-Operation: op\nSettleq-Dispatch: {'d' * 64}"
    parsed_trailers = run_git(
        builder.path, "interpret-trailers", "--parse", input=raw_commit.encode() + b"\n"
    )
    assert parsed_trailers == expected
    assert run_git(builder.path, "log", "-1", "--format=%(trailers)", commit_id) == expected + "\n"

    # A rebase or a cherry-pick rewrites the author, and Git validates it more strictly then.
    author = run_git(builder.path, "log", "-1", "--format=%an <%ae>", commit_id)
    assert author.endswith(" <settleq@settleq.invalid>")
    assert author.partition(" <")[0].strip(".,:;<>\"\\' ")


def test_commit_metadata_depends_only_on_admission(builder, monkeypatch):
    monkeypatch.setenv("GIT_AUTHOR_NAME", "another author")
    candidate = builder.build_candidate({"a": "new"}, actor="Zoë", message="Subject\r\n\r\nBody")
    metadata = run_git(builder.path, "log", "-1", "--format=%an|%aI|%cI|%s|%P", candidate.commit)
    author_name, author_date, committer_date, subject, parent_id = metadata.split("|")
    assert author_date.replace("Z", "+00:00") == ADMITTED_AT.isoformat()
    assert committer_date.replace("Z", "+00:00") == ADMITTED_AT.isoformat()
    assert (author_name, subject) == ("Zoë", "Subject")
    assert parent_id == run_git(builder.path, "rev-parse", "HEAD")


def test_builder_reads_only_objects_along_changed_path(tmp_path):
    """Every other object is deleted, so reading one would fail."""
    files = {f"d{i}/e{i}/f{j}": f"{i} {j}" for i in range(20) for j in range(5)}
    repository = make_repository(tmp_path / "repo", files | {".gitattributes": "*.psd filter=lfs"})
    commit_files(repository, {"second": "2"})
    suffixes = ["", ":", ":.gitattributes", ":d7", ":d7/e7", ":d7/e7/f3"]
    required_objects = {get_loose_object_path(repository, f"HEAD{suffix}") for suffix in suffixes}
    for object_path in set(repository.glob(".git/objects/??/*")) - required_objects:
        object_path.unlink()
    CommitBuilderHarness(repository).build_candidate({"d7/e7/f3": "new"})
    assert len(list(repository.glob(".git/objects/??/*"))) == len(required_objects) + 5


@pytest.mark.parametrize("revision", ["HEAD:", "HEAD:dir", "HEAD:dir/sub", "HEAD:dir/sub/c"])
def test_builder_distinguishes_missing_object_from_missing_file(repository, revision):
    get_loose_object_path(repository, revision).unlink()
    with pytest.raises((KeyError, pygit2.GitError)):
        CommitBuilderHarness(repository).build_candidate({"dir/sub/c": None})


def test_builder_writes_no_object_when_tree_changes_unadmitted_path(repository, monkeypatch):
    initial_object_counts = run_git(repository, "count-objects")
    rebuild_tree = trees.rebuild_tree

    def rebuild_with_extra_deletion(objects, tree_id, changes):
        return rebuild_tree(objects, tree_id, changes | {"binary": None})

    monkeypatch.setattr(trees, "rebuild_tree", rebuild_with_extra_deletion)
    with pytest.raises(AssertionError, match="not the admitted change"):
        CommitBuilderHarness(repository).build_candidate({"a": "new"})
    assert run_git(repository, "count-objects") == initial_object_counts


def test_recovery_accepts_only_child_of_base_within_admitted_paths(repository):
    admitted = CommitBuilderHarness(repository).build_work({"a": "new"}).admitted
    other_path_commit = CommitBuilderHarness(repository).build_candidate({"dir/b": "new"}).commit
    child_commit = commit_files(repository, {"a": "child"})
    assert validate_recovery_commit(repository, "HEAD", admitted).commit == child_commit
    grandchild_commit = commit_files(repository, {"a": "grandchild"})
    for commit_name in (other_path_commit, grandchild_commit, "unknown", "HEAD:a"):
        with pytest.raises(ArgumentError) as error_info:
            validate_recovery_commit(repository, commit_name, admitted)
        assert error_info.value.parameter == "commit"


def test_builder_normalizes_zero_padded_mode_as_git_does(tmp_path):
    repository = make_repository(tmp_path / "repo", {"dir/b": "b"})
    padded_tree = b"040000 dir\0" + bytes.fromhex(run_git(repository, "rev-parse", "HEAD:dir"))
    tree_id = run_git(
        repository, "hash-object", "-t", "tree", "-w", "--literally", "--stdin", input=padded_tree
    )
    base_commit = run_git(repository, "commit-tree", tree_id, "-m", "Padded")
    files = {"dir.txt": "x"}
    candidate = CommitBuilderHarness(repository).build_candidate(files, base_revision=base_commit)
    expected_commit = commit_files(repository, files)
    assert candidate.tree == run_git(repository, "rev-parse", f"{expected_commit}^{{tree}}")
