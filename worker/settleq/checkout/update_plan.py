"""Preparing an update: Git writes the new files aside, and the old ones are fingerprinted."""

import os
from collections.abc import Container, Sequence
from pathlib import Path

from settleq.checkout.atomic_files import (
    DIRECTORY_FINGERPRINT,
    format_fingerprint,
    read_fingerprint,
)
from settleq.checkout.repository import CheckoutRepository
from settleq.checkout.state import FileUpdate
from settleq.checkout.trees import (
    GITLINK_MODE,
    SYMLINK_MODE,
    Entry,
    TreeChange,
    join_fields,
    select_index,
)
from settleq.checkout.working_tree import NEW_FILES_NAME, SAVED_REASON
from settleq.git.command import GitCommand

INDEX_NAME = "index"


def plan_first_update(
    repository: CheckoutRepository, tree: str, directory: Path
) -> list[FileUpdate]:
    """Write all of `tree`, and its index, under `directory`. Each top-level entry is one update."""
    git = _select_working_tree(select_index(repository.git, directory / INDEX_NAME), directory)
    git.run("read-tree", "--reset", "-u", tree)
    return [FileUpdate(path.name, None, "entry") for path in (directory / NEW_FILES_NAME).iterdir()]


def plan_updates(
    repository: CheckoutRepository,
    git: GitCommand,
    changes: Sequence[TreeChange],
    locally_changed_paths: Container[str],
    directory: Path,
) -> tuple[list[FileUpdate], dict[str, str]]:
    """Write the new files of `changes` under `directory`, from the index of `git`.

    Returns their updates, and the reason for each path that does not match its old entry.
    """
    root, new_directory = repository.root, directory / NEW_FILES_NAME
    paths = join_fields(change.path for change in changes if change.new)
    if any(change.path.rpartition("/")[2] == ".gitattributes" for change in changes):
        # In an empty working tree, Git reads the new attributes from the index.
        _select_working_tree(git, directory).run("checkout-index", "-z", "--stdin", input=paths)
    else:  # Here, a filter's command can have a relative path.
        git.run("checkout-index", f"--prefix={new_directory}/", "-z", "--stdin", input=paths)

    updates, skipped, converted_files = [], {}, {}
    for path, old, new in changes:
        old_fingerprint = old and read_fingerprint(root / path)
        if old and old[0] == GITLINK_MODE:
            old_fingerprint = DIRECTORY_FINGERPRINT
            if reason := _find_submodule_obstacle(root, path, new):
                skipped[path] = reason
        elif old and old_fingerprint != format_fingerprint(old):
            if old_fingerprint and old_fingerprint.startswith("100") and old[0] != SYMLINK_MODE:
                converted_files[path] = old[1]
            else:
                skipped[path] = SAVED_REASON
        new_fingerprint = new and read_fingerprint(new_directory / path)
        if old_fingerprint != new_fingerprint:
            holds_local_change = new is None and path in locally_changed_paths
            updates.append(FileUpdate(path, old_fingerprint, new_fingerprint, holds_local_change))
    skipped |= dict.fromkeys(_find_changed_files(repository.git, converted_files), SAVED_REASON)
    return [update for update in updates if update.path not in skipped], skipped


def _select_working_tree(git: GitCommand, directory: Path) -> GitCommand:
    """Return a copy of `git` that writes files under `directory`."""
    (directory / NEW_FILES_NAME).mkdir(parents=True, exist_ok=True)
    attributes_file = git.read_text("config", "--type=path", "--default=", "core.attributesFile")
    return git.derive(
        directory=directory / NEW_FILES_NAME,
        environment={"GIT_WORK_TREE": str(directory / NEW_FILES_NAME)},
        config={"core.attributesFile": str(git.directory / attributes_file)}
        if attributes_file
        else {},
    )


def _find_changed_files(git: GitCommand, blob_ids: dict[str, str]) -> list[str]:
    """Return the paths in `blob_ids` whose files Git would now store as another blob."""
    if not blob_ids:
        return []
    # `hash-object` has no -z, and reads a line in quotes as a C string.
    lines = (b'"%s"\n' % b"".join(b"\\%03o" % byte for byte in os.fsencode(p)) for p in blob_ids)
    output = git.run("hash-object", "--stdin-paths", input=b"".join(lines), ok_statuses=(0, 128))
    # It stops at a file that has been deleted.
    current_ids = dict(zip(blob_ids, output.stdout.decode().split(), strict=False))
    return [path for path, blob_id in blob_ids.items() if current_ids.get(path) != blob_id]


def _find_submodule_obstacle(root: Path, path: str, new: Entry | None) -> str | None:
    """Return why the submodule at `path` cannot move to `new`, if it has a repository.

    If the pointer moved alone, the next `git add` would move it back.
    """
    if new and new[0] == GITLINK_MODE and os.path.lexists(root / path / ".git"):
        return (
            f"the submodule is at another commit. Fetch in it, run `git checkout {new[1]}` there,"
            " and run `settleq checkout` again"
        )
    return None
