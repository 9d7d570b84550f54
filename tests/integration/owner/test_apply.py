"""`Apply`, inline and uploaded, compared with what Git does and with what `git fsck` accepts."""

import json
import subprocess
from itertools import product

import pytest

from settleq import ArgumentError
from settleq.git import packfiles
from settleq.owner.commit_builder import validate_recovery_commit
from settleq.protocol import entries
from settleq.protocol.canonical_json import compute_blob_id
from settleq.protocol.path_quoting import encode_path
from tests.support.commit_builder import CommitBuilderHarness
from tests.support.git import (
    assert_fsck_passes,
    commit_entries,
    list_files,
    make_repository,
    run_git,
)

BLOB_A = compute_blob_id(b"a\n")
SECRET = b"on another branch"
SPECIAL_ENTRIES = {
    "link": ("120000", b"dir"),
    "module": ("160000", SECRET),  # The repository has a blob with this id.
    "run": ("100755", b"run\n"),
    "run 10:30.txt": ("100644", b"a\n"),
    "caf\udce9": ("100644", b"a\n"),
}
FILES = {"a": "a\n", "dir/b": "b\n", "dir/sub/c": "c\n"}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    path = make_repository(tmp_path_factory.mktemp("apply") / "app", FILES)
    commit_entries(path, SPECIAL_ENTRIES)
    yield CommitBuilderHarness(path)
    assert_fsck_passes(path)


def build_write(path, text="new\n", **fields):
    return {"path": encode_path(path), "text": text, "expect": "any"} | fields


def build_delete(path):
    return {"path": encode_path(path), "delete": True, "expect": "any"}


def build_move(source, path, **fields):
    return [build_delete(source), {"path": path, "source": encode_path(source)} | fields]


def encode_upload(entries):
    upload = b""
    for entry in entries:
        content = entry.get("text", "").encode()
        header = {name: value for name, value in entry.items() if name != "text"}
        header |= {"size": len(content)} if "text" in entry else {}
        upload += json.dumps(header).encode() + b"\n" + content
    return upload


def build_inline_options(entries):
    return {"tool": "Apply", "args": {"entries": entries}}


@pytest.fixture(params=["inline", "uploaded"])
def build_options(request):
    if request.param == "inline":
        return build_inline_options
    return lambda entries: {"upload": encode_upload(entries)}


CHANGES = {
    "Add new": ([build_write("new")], {"new": "100644"}),
    "Update run": ([build_write("run")], {"run": "100755"}),
    "Update a": ([build_write("a", "dir", mode="120000")], {"a": "120000"}),
    "Update link": ([build_write("link", mode="100644")], {"link": "100644"}),
    "Update module": (
        [{"path": "module", "mode": "160000", "id": "2" * 40, "expect": "any"}],
        {"module": "160000"},
    ),
    "Update run 10:30.txt": (
        [build_write("run 10:30.txt", expect=f"100644:{BLOB_A}")],
        {"run 10:30.txt": "100644"},
    ),
    "Delete module": ([build_delete("module")], {"module": None}),
    "Make a executable": ([{"path": "a", "source": "a", "mode": "100755"}], {"a": "100755"}),
    "Make run non-executable": ([build_write("run", "run\n", mode="100644")], {"run": "100644"}),
    "Add copy": ([{"path": "copy", "source": "run"}], {"copy": "100755"}),
    "Rename a to z": (build_move("a", "z", mode="100755"), {"a": None, "z": "100755"}),
    "Rename a to y": ([build_delete("a"), build_write("y", "a\n")], {"a": None, "y": "100644"}),
    r'Rename "caf\351" to é': (build_move("caf\udce9", "é"), {"caf\udce9": None, "é": "100644"}),
    "Rename dir to lib": (
        build_move("dir/b", "lib/b") + build_move("dir/sub/c", "lib/sub/c"),
        {"dir/b": None, "dir/sub/c": None, "lib/b": "100644", "lib/sub/c": "100644"},
    ),
    "Rename 2 files": (
        build_move("a", "x/a") + build_move("link", "x/link"),
        {"a": None, "link": None, "x/a": "100644", "x/link": "120000"},
    ),
    "Add 1 file and delete 2": (
        [build_write("dir", expect="absent"), build_delete("dir/b"), build_delete("dir/sub/c")],
        {"dir": "100644", "dir/b": None, "dir/sub/c": None},
    ),
    "Update 2 files, add 1 and delete 1": (
        [build_write("module/x"), build_delete("module"), build_write("a"), build_write("run")],
        {"module/x": "100644", "module": None, "a": "100644", "run": "100755"},
    ),
}


@pytest.mark.parametrize("title", CHANGES)
def test_apply_builds_commit_whose_title_and_diff_describe_it(builder, build_options, title):
    entries, expected_modes = CHANGES[title]
    candidate = builder.build_candidate({}, **build_options(entries))
    old_files, new_files = (list_files(builder.path, name) for name in ("HEAD", candidate.commit))
    modes = {
        path: new_files[path][0] if path in new_files else None
        for path, _ in old_files.items() ^ new_files.items()
    }
    assert modes == expected_modes
    assert run_git(builder.path, "show", "-s", "--format=%s", candidate.commit) == title
    run_git(builder.path, "read-tree", "HEAD")
    run_git(builder.path, "apply", "--cached", input=candidate.result["diff"].encode())
    assert run_git(builder.path, "write-tree") == candidate.tree


@pytest.mark.parametrize(
    ("entries", "code"),
    [
        ([build_write("a", expect=f"100755:{BLOB_A}")], "file_changed"),
        ([build_write("a", expect=None)], "expect_required"),
        ([build_write("a", id=BLOB_A)], "malformed"),
        ([build_write("a"), build_delete(r'"\141"') | {"path": r'"\141"'}], "malformed"),
        ([build_write("link")], "symlink"),
        ([build_write("link/x")], "symlink"),
        ([build_write("dir", mode="100644"), build_delete("dir/b")], "directory"),
        ([build_write("new", "", mode="120000")], "malformed"),
        ([build_write("new", "a\0", mode="120000")], "malformed"),
        ([build_write("new", mode="100664")], "malformed"),
        ([build_write("aux .c")], "bad_path"),
        ([build_write("new\udce9")], "bad_path"),
        ([build_write("new:1", expect=BLOB_A)], "file_changed"),
        ([{"path": "new", "mode": "160000", "id": "0" * 40}], "malformed"),
        ([{"path": "new", "mode": "100644", "id": compute_blob_id(SECRET)}], "malformed"),
        ([{"path": "new", "source": "a", "id": compute_blob_id(SECRET)}], "file_changed"),
        ([{"path": "new", "source": "module", "mode": "100644"}], "submodule"),
        ([{"path": "new", "source": "dir", "mode": "100644"}], "directory"),
        ([{"path": "new", "source": "missing"}], "not_found"),
    ],
)
def test_apply_fails_when_entry_is_unsafe(builder, build_options, entries, code):
    assert builder.find_error_code({}, **build_options(entries)) == code


@pytest.mark.parametrize(
    ("upload", "code"),
    [
        (b'{"path": "new", "size": 0}', "malformed"),
        (b'{"path": "new", "size": 2}\nx', "malformed"),
        (b'{"path": "new", "size": 1}\nxy', "malformed"),
        (b'{"path": "new", "path": "a", "size": 0}\n', "malformed"),
        (b'{"path": "new", "size": 0, "other": 1}\n', "malformed"),
        (b'{"path": "new", "text": ""}\n', "malformed"),
        (b'{"path": "\xff", "size": 0}\n', "malformed"),
        (b'{"path": "newer", "size": 0}\n', "malformed"),
        (b"[" * 9999 + b"\n", "malformed"),
        (b" " * 99_999 + b'{"path": "new", "size": 0}\n', "malformed"),
        (b'{"path": "new", "size": 104857601}\n', "too_large"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_apply_fails_when_upload_is_invalid(builder, upload, code):
    assert builder.find_error_code({}, upload=upload, paths=["new"]) == code


@pytest.mark.parametrize(("limit", "value"), [("MAX_CHANGED_FILES", 2), ("MAX_CHANGE_BYTES", 4)])
def test_apply_enforces_totals_and_counts_move_once(builder, monkeypatch, limit, value):
    monkeypatch.setattr(entries, limit, value)
    change = [*build_move("a", "z"), build_write("new")]
    assert builder.find_error_code({}, upload=encode_upload(change)) is None
    assert (
        builder.find_error_code({}, upload=encode_upload([*change, build_write("y")]))
        == "too_large"
    )


def test_apply_stores_pack_and_leaves_nothing_when_it_fails(tmp_path, monkeypatch):
    builder = CommitBuilderHarness(make_repository(tmp_path / "app", FILES))
    upload = encode_upload(build_write(f"many/{number}", str(number)) for number in range(200))
    options = {"upload": upload, "paths": ["many", "other"]}
    files_before = set(builder.path.rglob("objects/*/*"))
    with monkeypatch.context() as patch:
        patch.setattr(packfiles, "iter_pack", lambda _: [b"not a pack"])
        with pytest.raises(OSError, match="index-pack"):
            builder.build_candidate({}, **options)
    assert set(builder.path.rglob("objects/*/*")) == files_before
    assert not list(builder.temporary_directory.iterdir())

    candidate = builder.build_candidate({}, **options)
    assert builder.build_candidate({}, **options) == candidate
    new_files = set(builder.path.rglob("objects/*/*")) - files_before
    assert sorted(path.suffix for path in new_files) == [".idx", ".pack"]
    tree_id = run_git(builder.path, "rev-parse", f"{candidate.commit}:many")
    assert candidate.result["blobs"] == (tree_id, None)
    assert_fsck_passes(builder.path)


@pytest.mark.parametrize(("paths", "is_valid"), [([], True), (["x"], True), (["x/z"], False)])
def test_recovery_commit_may_change_only_covered_paths(builder, paths, is_valid):
    commit = builder.build_candidate({"x/y": ""}).commit
    admitted = builder.build_work({}, upload=b"\n", paths=paths).admitted
    if is_valid:
        assert validate_recovery_commit(builder.path, commit, admitted).commit == commit
    else:
        with pytest.raises(ArgumentError, match="only the admitted paths"):
            validate_recovery_commit(builder.path, commit, admitted)


def list_fsck_findings(repository, entries):
    """Return those of `entries`, each a name, a mode and content, that `git fsck` objects to."""
    blob_ids = {
        content: run_git(repository, "hash-object", "-w", "--stdin", input=content.encode())
        for content in {content for *_, content in entries}
    }
    records = "".join(f"{mode} blob {blob_ids[text]}\t{name}\0\0" for name, mode, text in entries)
    records = records.encode(errors="surrogateescape")
    tree_ids = run_git(repository, "mktree", "-z", "--batch", input=records).split()
    command = ["git", "-C", repository, "fsck", "--strict", "--no-dangling"]
    report = subprocess.run(command, capture_output=True, check=False).stderr.decode("latin-1")
    return [
        entry
        for entry, tree_id in zip(entries, tree_ids, strict=True)
        if tree_id in report or blob_ids[entry[2]] in report
    ]


def test_apply_refuses_every_name_that_fsck_rejects(tmp_path):
    stems = [".git", "git~1", ".gitmodules", ".gitattributes", ".gitignore", ".mailmap", "~1000000"]
    stems += ["gitmod~4", "gitatt~1", "gitign~2", "mailma~3", "gi7eba~9", "gi7d2~10", "gi250a~1"]
    stems += ["maba30~1", "ma~12345", ".gitkeep", "gitmod~5"]
    templates = ["{}", "{} .", "{}:x", "a\\{}", "\u200c{}", "{}\uffff", "{}\udcffx"]
    names = [template.format(stem) for template, stem in product(templates, stems)]
    links = [(name, "120000", "target") for name in {*names, *map(str.upper, stems)}]
    repository = make_repository(tmp_path / "app", {"a": "a\n"})
    rejected_names = {name for name, *_ in list_fsck_findings(repository, links)}
    assert len(rejected_names) > 80

    # The path policy does not apply to a name that is tracked already.
    records = "".join(f"100644 blob {BLOB_A}\t{name}\0" for name, *_ in links)
    tree_id = run_git(repository, "mktree", "-z", input=records.encode(errors="surrogateescape"))
    base_id = run_git(repository, "commit-tree", "-m", "Names", tree_id)
    builder = CommitBuilderHarness(repository)
    codes = {
        name: builder.find_error_code(
            {},
            base_revision=base_id,
            **build_inline_options([build_write(name, mode="120000", expect=BLOB_A)]),
        )
        for name in (*rejected_names, ".gitkeep", "gitmod~5")
    }
    assert {name for name, code in codes.items() if code is None} == {".gitkeep", "gitmod~5"}


def test_apply_refuses_only_gitmodules_that_fsck_rejects(builder, tmp_path):
    settings = ["url = ../a", "url = -x", "path = -x", "update = !x", "url = https://%0a/", "[x"]
    texts = [f'[submodule "a"]\n{setting}\n' for setting in settings]
    texts += ["", '[submodule "../a"]\npath = a\n']
    files = [(".gitmodules", "100644", text) for text in texts]
    findings = list_fsck_findings(make_repository(tmp_path / "app", {}), files)
    assert len(findings) == 6
    for file in files:
        code = builder.find_error_code({"dir/.gitmodules": file[2]})
        assert code == ("reserved_path" if file in findings else None), file
