"""Upgrading a checkout of version 0.1.0."""

import json

import pytest

from settleq import SetupError
from tests.support.checkout import LINES, get_status, replace_text, write_files
from tests.support.git import assert_fsck_passes, make_repository


def write_released_checkout(harness, root, revision, revisions_by_path=frozendict()):
    """Write raw blobs and their manifest, as version 0.1.0 did. A revision of None omits a path."""
    workspace, files = harness.workspace, {}
    paths = [entry.path for entry in workspace.list(recursive=True, revision=revision).entries]
    for path, file_revision in (dict.fromkeys(paths, revision) | dict(revisions_by_path)).items():
        if file_revision:
            (entry,) = workspace.list(path, revision=file_revision).entries
            write_files(root, {path: workspace.fetch([path], revision=file_revision).blobs[0]})
            files[path] = [entry.kind, entry.id]
    manifest = {"workspace": workspace.name, "revision": revision, "files": files}
    write_files(root, {".settleq-checkout": json.dumps(manifest)})


@pytest.mark.parametrize("command", ["update", "submit"])
def test_command_upgrades_released_checkout(harness, tmp_path, command):
    workspace, root = harness.workspace, tmp_path / "old"
    workspace.edit("a.txt", "line 1\n", "theirs\n")
    workspace.edit("src/b.py", "LINE 10", "SUBMITTED")
    workspace.edit("src/b.py", "LINE 1\n", "THEIRS\n")
    write_released_checkout(harness, root, 2, {"a.txt": 1, "src/b.py": 3, "logo.png": None})
    replace_text(root / "a.txt", "line 20", "ours")
    replace_text(root / "src/b.py", "SUBMITTED", "OURS")
    write_files(root, {"new.txt": "n"})

    getattr(harness, command)(root)
    harness.submit(root)
    assert harness.update(root).skipped == {}

    assert harness.list_paths() == [".gitignore", "a.txt", "logo.png", "new.txt", "src/b.py"]
    assert harness.read_text("a.txt") == LINES.replace("line 1\n", "theirs\n").replace(
        "line 20", "ours"
    )
    assert {"THEIRS", "OURS"} <= set(harness.read_text("src/b.py").split())
    assert (get_status(root), (root / ".settleq-checkout").exists()) == ([], False)
    assert_fsck_passes(root)


def test_upgrade_converts_files_that_were_written_raw(harness, root, tmp_path):
    attributes = "*.rc working-tree-encoding=UTF-16LE"
    write_files(root, {".gitattributes": attributes, "a.rc": "abc\n".encode("utf-16-le")})
    harness.submit(root)
    write_released_checkout(harness, tmp_path / "old", 2)
    assert harness.submit(tmp_path / "old").sent == []
    assert (tmp_path / "old/a.rc").read_bytes() == (root / "a.rc").read_bytes()


def test_upgrade_refuses_foreign_versions_and_repositories(harness, tmp_path):
    write_released_checkout(harness, root := tmp_path / "old", 1)
    replace_text(root / ".settleq-checkout", harness.workspace.read("a.txt").blob, "1" * 40)
    with pytest.raises(SetupError, match="checkout of another repository"):
        harness.submit(root)
    assert (root / ".settleq-checkout").exists()

    write_released_checkout(harness, root := make_repository(tmp_path / "git", {}), 1)
    with pytest.raises(SetupError, match=r"move its \.git away"):
        harness.update(root)
