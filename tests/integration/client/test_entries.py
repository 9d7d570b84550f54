"""Bytes, special entries and large changes through `Workspace`, against a real owner."""

import random

import pytest

from settleq import (
    ArgumentError,
    Client,
    EntryUpdate,
    File,
    NoEffectError,
    RejectedError,
    Submodule,
    Symlink,
    Workspace,
)
from settleq.client.entries import validate_entries
from settleq.local_stack import LocalStack
from settleq.protocol.canonical_json import compute_blob_id
from settleq.protocol.commands import MAX_COMMAND_BYTES
from settleq.protocol.entries import MAX_BLOB_BYTES, MAX_CHANGED_FILES
from settleq.protocol.reads import MAX_RANGE_BYTES
from tests.support.deployment import run_cli
from tests.support.git import assert_fsck_passes, list_files, make_repository

FORBIDDEN_NAMES = ["run 10:30.txt", "caf\udce9", "two\nlines", "aux .c", '"a\\n"', "d\udce9/x"]
NEW_FILE = 0o100644, "1" * 40


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directories = "delete", "rename", "patch", "cli", "list"
    files = {f"{directory}/{name}": "x" for directory in directories for name in FORBIDDEN_NAMES}
    repository = make_repository(tmp_path_factory.mktemp("entries") / "app", files)
    yield repository
    assert_fsck_passes(repository)


@pytest.fixture(scope="module")
def workspace(repository):
    with LocalStack(repository.with_name("home")) as stack:
        stack.serve(repository, "app")
        with Client(home=stack.home.path) as client:
            yield Workspace("app", client)


def get_recorded_input(workspace, change):
    return workspace.client.get("app", change.operation, input=True).input


@pytest.mark.parametrize(
    ("content", "tool", "is_uploaded"),
    [
        (b"text", "Write", False),
        (b"\xff\0", "Apply", False),
        ("x" * (MAX_COMMAND_BYTES - 1000), "Write", False),
        ("\0" * (MAX_COMMAND_BYTES // 6), "Apply", True),
        (random.Random(0).randbytes(2 * MAX_RANGE_BYTES + 1), "Apply", True),
    ],
    ids=["text-bytes", "binary", "large-text", "escaped-text", "large-binary"],
)
def test_write_chooses_wire_form_and_adopts_retry(workspace, request, content, tool, is_uploaded):
    path = request.node.callspec.id
    change = workspace.write(path, content, operation=path)
    recorded = get_recorded_input(workspace, change)
    assert (recorded["tool"], "upload" in recorded["args"]) == (tool, is_uploaded)
    data = content if isinstance(content, bytes) else content.encode()
    assert (workspace.read_bytes(path), change.blob) == (data, compute_blob_id(data))
    assert workspace.read_range(path, offset=len(data) - 1).data == data[-1:]

    workspace.delete(path, expect=change.blob)
    retry = workspace.write(path, content, operation=path)
    assert (retry.commit, retry.adopted) == (change.commit, True)
    with pytest.raises(RejectedError, match="conflict"):
        workspace.write(path, data + b"\xff", operation=path)


def test_patch_stores_every_kind_of_entry(workspace, repository):
    files = [
        File("kinds/binary", b"\xff", executable=True),
        File("kinds/link", Symlink("caf\udce9")),
        File("kinds/module", Submodule("1" * 40)),
        {"path": "kinds/other", "content": b"\xfe"},
    ]
    assert list_files(repository, f"{workspace.patch(files)}:kinds") == {
        "binary": ("100755", compute_blob_id(b"\xff")),
        "link": ("120000", compute_blob_id(b"caf\xe9")),
        "module": ("160000", "1" * 40),
        "other": ("100644", compute_blob_id(b"\xfe")),
    }


def test_write_keeps_concurrent_chmod_unless_expect_has_mode(workspace):
    blob = workspace.write("script", b"\xff").blob
    workspace.patch([File("script", b"\xff", executable=True)])
    with pytest.raises(NoEffectError, match="now has the mode 100755"):
        workspace.write("script", b"\xfe", expect=f"100644:{blob}")
    workspace.write("script", b"\xfe", expect=blob)
    assert workspace.read_range("script").executable


@pytest.mark.parametrize(("template", "paths"), [("a/b/{}/c", ("a/b",)), ("root-{}", ())])
def test_apply_entries_uploads_once_under_covering_paths(workspace, repository, template, paths):
    contents = {template.format(number): b"%d" % number for number in range(1001)}
    updates = [
        EntryUpdate(path, None, (0o100644, compute_blob_id(content)), len(content))
        for path, content in contents.items()
    ]
    chunk_sizes = []
    change, retry = (
        workspace.apply_entries(
            updates,
            lambda updates: [b"".join(contents[update.path] for update in updates)],
            on_progress=chunk_sizes.append,
            operation=f"many-{len(paths)}",
        )
        for _ in range(2)
    )
    assert (retry.commit, retry.adopted, len(chunk_sizes)) == (change.commit, True, 1)
    assert workspace.client.get("app", change.operation).paths == paths
    assert contents.keys() <= list_files(repository, change.commit).keys()


@pytest.mark.parametrize("pieces", [[b"a"], [b"abc"], ["ab"]])
def test_apply_entries_rejects_content_that_contradicts_size(workspace, pieces):
    with pytest.raises(ArgumentError, match="read_contents"):
        workspace.apply_entries([EntryUpdate("new", None, NEW_FILE, 2)], lambda _: pieces)


@pytest.mark.parametrize(
    ("file_count", "size"),
    [(1, MAX_BLOB_BYTES + 1), (11, MAX_BLOB_BYTES), (MAX_CHANGED_FILES + 1, 0)],
)
def test_validate_entries_rejects_change_over_limit(file_count, size):
    updates = [EntryUpdate(str(number), None, NEW_FILE, size) for number in range(file_count)]
    with pytest.raises(RejectedError, match="too_large"):
        validate_entries(updates)


def test_forbidden_tracked_name_can_be_removed(workspace, repository):
    for number, name in enumerate(FORBIDDEN_NAMES):
        workspace.delete(f"delete/{name}", expect=workspace.read(f"delete/{name}").blob)
        workspace.rename(f"rename/{name}", f"valid/{number}")
    workspace.patch([File(f"patch/{name}", None, expect="any") for name in FORBIDDEN_NAMES])
    for entry in workspace.list("list", recursive=True).entries:
        workspace.delete(entry.path, expect=entry.id)
    home = repository.with_name("home")
    commit = run_cli("rename", "--home", home, "app", "cli/caf\udce9", "valid/cli").stdout.strip()
    paths = list_files(repository, commit)
    assert [path for path in paths if path.startswith(("delete", "rename", "patch", "list"))] == []
    assert sum(path.startswith("valid/") for path in paths) == len(FORBIDDEN_NAMES) + 1


@pytest.mark.parametrize("path", ["aux .c", "lpt0", "a/LPT0.txt", "caf\udce9"])
def test_new_forbidden_name_is_rejected_by_every_call(workspace, path):
    for call, *arguments in [
        (workspace.write, path, ""),
        (workspace.write, path, b"\xff"),
        (workspace.patch, [File(path, "")]),
        (workspace.rename, "cli", path),
    ]:
        with pytest.raises(RejectedError, match="bad_path"):
            call(*arguments)
