"""Upgrading a checkout of version 0.1.0, which has a manifest in place of a Git repository.

The manifest lists the version of each file that was last written or submitted. Those versions
become the base, so a file that was never written is an addition of the head, and no deletion.
"""

from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Literal

import msgspec

from settleq.checkout.atomic_files import format_fingerprint, read_fingerprint
from settleq.checkout.index import edit_index
from settleq.checkout.progress import ProgressReporter
from settleq.checkout.remote import fetch_commit, fetch_head
from settleq.checkout.repository import CheckoutRepository, LocalHead
from settleq.checkout.state import Base, FileUpdate
from settleq.checkout.trees import (
    EXECUTABLE_MODE,
    FILE_MODE,
    SYMLINK_MODE,
    Entry,
    TreeChange,
    join_fields,
    read_fields,
)
from settleq.checkout.working_tree import NEW_FILES_NAME, WorkingTreeWriter
from settleq.client.sync_client import Workspace
from settleq.protocol.errors import NoEffectError, SetupError
from settleq.protocol.text import quote_truncated

MANIFEST_NAME = ".settleq-checkout"
_MODES = frozendict(file=FILE_MODE, executable=EXECUTABLE_MODE, symlink=SYMLINK_MODE)


class Manifest(msgspec.Struct):
    workspace: str
    revision: int = 0
    """The last revision that was checked out in full, or 0."""
    files: dict[str, tuple[Literal["file", "executable", "symlink"], str]] = {}


def read_manifest(root: Path) -> Manifest | None:
    """Return the manifest in `root`, or None if there is none. Raises `SetupError`."""
    try:
        return msgspec.json.decode((root / MANIFEST_NAME).read_bytes(), type=Manifest)
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError, msgspec.DecodeError:
        raise SetupError(
            f"{root / MANIFEST_NAME} is corrupt. Check out into a new directory, and copy your"
            " changes there."
        ) from None


def upgrade_checkout(
    workspace: Workspace,
    repository: CheckoutRepository,
    manifest: Manifest,
    report_progress: ProgressReporter,
) -> None:
    """Give the new `repository` the base that `manifest` describes, and delete the manifest.

    Raises `SetupError` if `workspace` has never had one of its versions.
    """
    entries = {path: (_MODES[kind], blob_id) for path, (kind, blob_id) in manifest.files.items()}
    base = _build_base(workspace, repository, manifest.revision, entries, report_progress)
    local_head = LocalHead(base.commit, base.tree)
    with edit_index(repository, local_head) as index:
        index.refresh()
        # Version 0.1.0 wrote blobs without their filters and encodings.
        unconverted_paths = [
            path
            for path in read_fields(index.git, "diff-files", "--name-only")
            if read_fingerprint(repository.root / path) == format_fingerprint(entries[path])
        ]
        directory = repository.trees.allocate_path()
        prefix = f"{directory}/{NEW_FILES_NAME}/"
        arguments = ("checkout-index", f"--prefix={prefix}", "-z", "--stdin")
        directory.mkdir()
        index.git.run(*arguments, input=join_fields(unconverted_paths))
        updates = [
            FileUpdate(
                path, format_fingerprint(entries[path]), read_fingerprint(Path(prefix, path))
            )
            for path in unconverted_paths
        ]
        WorkingTreeWriter(repository, directory).apply_updates(updates, {}, lambda _: None)
    repository.record_base(base, None, base.commit)
    (repository.root / MANIFEST_NAME).unlink()


def _build_base(
    workspace: Workspace,
    repository: CheckoutRepository,
    revision: int,
    entries: dict[str, Entry],
    report_progress: ProgressReporter,
) -> Base:
    """Fetch the blobs of `entries` from the revisions that have them, and commit their tree."""
    trees, latest_revision = repository.trees, fetch_head(workspace).revision
    if revision > latest_revision:
        raise _build_mismatch_error(workspace, repository, f"revision {revision}")
    missing_entries = dict(entries)

    def fetch_revision(revision: int) -> dict[str, Entry]:
        head = fetch_head(workspace, revision)
        fetch_commit(workspace, repository, head, report_progress)
        accepted_entries = trees.list_entries(head.tree)
        for path in missing_entries.keys() & accepted_entries.keys():
            if missing_entries[path][1] == accepted_entries[path][1]:
                del missing_entries[path]
        return accepted_entries

    head = fetch_head(workspace, revision or latest_revision)
    head_entries = fetch_revision(head.revision)
    while missing_entries:
        path, (_, blob_id) = missing_entries.popitem()
        for candidate in _iter_revisions(head.revision, latest_revision):
            if _has_blob(workspace, candidate, path, blob_id):
                fetch_revision(candidate)
                break
        else:
            raise _build_mismatch_error(
                workspace, repository, f"version of {quote_truncated(path)}"
            )
    changes = [
        TreeChange(path, head_entries.get(path), entries.get(path))
        for path in head_entries.keys() | entries.keys()
        if head_entries.get(path) != entries.get(path)
    ]
    if (tree := trees.apply_changes(head.tree, changes)) == head.tree:
        return Base.from_head(head)
    message = f"Record the versions in {MANIFEST_NAME}"
    return Base(trees.create_commit(tree, [head.commit], message), tree, head)


def _iter_revisions(start: int, latest: int) -> Iterator[int]:
    """Yield `latest`, and then the other revisions by their distance from `start`."""
    pairs = zip_longest(range(start - 1, 0, -1), range(start + 1, latest))
    return chain([latest], filter(None, chain.from_iterable(pairs)))


def _has_blob(workspace: Workspace, revision: int, path: str, blob_id: str) -> bool:
    try:
        entries = workspace.list(path, revision=revision).entries
    except NoEffectError:
        return False
    return any((entry.path, entry.id) == (path, blob_id) for entry in entries)


def _build_mismatch_error(
    workspace: Workspace, repository: CheckoutRepository, description: str
) -> SetupError:
    return SetupError(
        f"{repository.root} is a checkout of another repository: workspace {workspace.name} has"
        f" never had its {description}. Check the settings, or use another directory."
    )
