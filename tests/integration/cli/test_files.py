import json
from base64 import b64decode

import pytest

from settleq.local_stack import LocalStack
from settleq.protocol.entries import MAX_BLOB_BYTES
from settleq.protocol.reads import MAX_RANGE_BYTES
from tests.support.deployment import parse_json_lines, run_cli
from tests.support.git import list_files, make_repository, run_git


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository that a local stack serves as the workspace `app`."""
    repository = make_repository(tmp_path_factory.mktemp("files") / "app", {"a.txt": "a\na\n"})
    with LocalStack(repository.with_name("home")) as stack:
        stack.serve(repository, "app")
        yield repository


@pytest.fixture
def run_command(repository):
    """A function that runs a command on the workspace `app`."""

    def run_on_workspace(command, *arguments, input=""):
        home = repository.with_name("home")
        return run_cli(command, "--home", home, "app", *arguments, input=input)

    return run_on_workspace


def test_file_commands_write_edit_rename_and_delete(run_command, repository, tmp_path):
    source = tmp_path / "source"
    source.write_bytes("\ufeff- é\r\n- é".encode())
    commit = run_command("write", "d/f", source, "-m", "Add f", "--actor", "Ada").stdout.strip()
    assert run_git(repository, "show", "-s", "--format=%an: %s", commit) == "Ada: Add f"

    edit_arguments = ("edit", "--all", "--json", "--operation", "e1", "d/f", "--", "- é", "-")
    edit, retry = (json.loads(run_command(*edit_arguments).stdout) for _ in range(2))
    assert retry == edit | {"adopted": True}

    commit = run_command("rename", "d/f", "d/g").stdout.strip()
    assert run_git(repository, "show", f"{commit}:d/g") == "\ufeff-\r\n-"
    blob_id = edit["blobs"]["d/f"]
    assert run_command("list", "d").stdout.split() == [blob_id, "file", "d/g"]

    assert run_command("delete", "d/g", "--expect", blob_id).returncode == 0
    entries = parse_json_lines(run_command("list", "-r", "--json").stdout)
    assert "d/g" not in [entry["path"] for entry in entries]
    assert run_command("read", "d/f", "--at", edit["revision"] - 1).stdout == source.read_text()


def test_multi_edit_rename_and_delete_accept_unnormalized_paths(run_command, repository):
    run_command("write", "./pkg//a.py", input="old\n")
    run_command("write", "pkg/b.py", input="old\n")
    edits = [
        {"path": f"./pkg/{name}.py", "old_string": "old", "new_string": "new"} for name in "ab"
    ]
    commit = run_command("multi-edit", input=json.dumps(edits)).stdout.strip()
    assert run_git(repository, "grep", "-l", "new", commit, "--", "pkg").count(".py") == 2

    tree_id = json.loads(run_command("rename", "pkg/", "./lib/", "--json").stdout)["blobs"]["lib"]
    assert "tree id as --expect" in run_command("delete", "lib/").stderr
    commit = run_command("delete", "lib/", "--expect", tree_id).stdout.strip()
    assert not run_git(repository, "ls-tree", commit, "lib", "pkg")


def test_patch_reads_standard_input_or_file_with_bom_and_crlf(run_command, tmp_path):
    files = [{"path": "run", "content": "é\n", "executable": True}]
    assert run_command("patch", input=json.dumps(files)).returncode == 0
    file = json.loads(run_command("read", "run", "--json").stdout)
    assert (file["text"], file["executable"]) == ("é\n", True)

    source = tmp_path / "patch.json"
    source.write_text(json.dumps({"files": files}, indent=1), "utf-8-sig", newline="\r\n")
    assert run_command("patch", source).stderr == "Nothing needed changing.\n"


@pytest.mark.parametrize(
    ("arguments", "input", "exit_status", "message"),
    [
        (("edit", "a.txt", "a", "b"), "", 1, "OLD has 2 matches at line(s) 1, 2"),
        (("write", "a.txt"), "b", 1, "expect_required"),
        (("write", "../a"), "b", 1, "bad_path"),
        (("write", "b", "missing"), "", 2, "Cannot read missing"),
        (("patch",), "", 2, "standard input as a patch. It is not strict JSON"),
        (("patch",), '[{"path": "a.txt"}]', 2, "exactly one of `content`"),
        (("patch",), '[{"path": "a", "path": "b"}]', 2, "It repeats the key 'path'"),
        (("patch",), '[{"path": "a", "expect": "Any"}]', 2, 'a blob id, "absent" or "any" - at'),
        (("patch",), "[" * 999, 2, "nests too deeply"),
    ],
    ids=[
        "ambiguous-match",
        "no-expectation",
        "invalid-path",
        "missing-source",
        "empty-patch",
        "missing-field",
        "duplicate-key",
        "invalid-expectation",
        "deep-nesting",
    ],
)
def test_file_command_reports_cause_when_it_fails(
    run_command, arguments, input, exit_status, message
):
    result = run_command(*arguments, input=input)
    assert (result.returncode, result.stdout) == (exit_status, "")
    assert message in result.stderr


def test_write_stores_bytes_that_are_not_text(run_command, tmp_path):
    source = tmp_path / "image"
    source.write_bytes(content := b"\xff\0" * (MAX_RANGE_BYTES // 2 + 1))
    run_command("write", "image", source)
    file = json.loads(run_command("read", "image", "--json").stdout)
    assert (b64decode(file["base64"], validate=True), file["size"]) == (content, len(content))


def test_write_refuses_file_over_limit(run_command, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(MAX_BLOB_BYTES + 1)
    assert f"limit of {MAX_BLOB_BYTES} bytes" in run_command("write", "b", file.name).stderr


def test_patch_takes_every_kind_of_entry(run_command, repository):
    files = [
        {"path": "kinds/binary", "base64": "/wA=", "executable": True},
        {"path": "kinds/link", "symlink": "binary"},
        {"path": "kinds/module", "submodule": "1" * 40},
        *({"path": f"many/{number}", "content": ""} for number in range(1000)),
    ]
    commit = run_command("patch", input=json.dumps(files)).stdout.strip()
    modes = [mode for mode, _ in list_files(repository, f"{commit}:kinds").values()]
    assert modes == ["100755", "120000", "160000"]
    assert run_git(repository, "show", f"{commit}:kinds/binary") == "\udcff\0"
