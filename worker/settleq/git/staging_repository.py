"""A temporary Git directory, in which the `git` program merges without touching the repository.

To Git it is a linked worktree: it shares the repository's objects, configuration and `info/`, and
has its own `HEAD`, index and working tree. New objects stay in it until they are installed.
"""

import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pygit2
from pygit2.enums import ObjectType

from settleq.git.command import GitCommand
from settleq.git.commits import encode_commit
from settleq.git.fsync import fsync_paths
from settleq.git.repository import Repository

_REPLACE_REF_BASE = "refs/worktree/replace/"
"""Refs under `refs/worktree/` belong to one worktree, so the repository never sees these."""
_NO_SIDE_EFFECTS = frozendict(
    {
        "core.fsmonitor": "false",
        "core.hooksPath": "/dev/null",
        "core.sparseCheckout": "false",
        "core.splitIndex": "false",
        # A partial clone's fetch would start these.
        "gc.auto": "0",
        "maintenance.auto": "false",
    }
)
_DISABLED_FILTER = frozendict(clean="", smudge="", process="", required="false")


class StagingRepository:
    """A staging repository for `repository`, which the constructor creates as `directory`.

    The caller deletes `directory`. `git` runs there with no hook and no filter, and in a partial
    clone it fetches what it needs. Every method raises `OSError` or `GitError` if a write fails.
    """

    def __init__(self, repository: Repository, directory: Path) -> None:
        self._repository = repository
        self._directory = directory
        self._work_tree = directory / "work-tree"
        objects_directory = directory / "objects"
        for name in ("objects/info", "objects/pack", _REPLACE_REF_BASE, self._work_tree.name):
            repository.permissions.create_directory(directory / name)
        common_directory = repository.common_directory
        (directory / "HEAD").write_text("ref: refs/heads/unused\n")
        (directory / "commondir").write_bytes(bytes(common_directory) + b"\n")
        (objects_directory / "info/alternates").write_bytes(bytes(common_directory / "objects"))
        self._objects = pygit2.Odb(str(objects_directory))
        self.config = repository.load_config()
        self.git = GitCommand(
            self._work_tree,
            environment={
                "GIT_DIR": str(directory),
                "GIT_WORK_TREE": str(self._work_tree),
                "GIT_OBJECT_DIRECTORY": str(objects_directory),
            },
            config=_build_overrides(self.config.values) | dict(_NO_SIDE_EFFECTS),
        )

    def read_object(self, object_id: str) -> bytes:
        """Return the content of `object_id`. It fetches nothing, and raises `KeyError` instead."""
        return self._objects.read(object_id)[1]

    def get_object_size(self, object_id: str) -> int:
        """Return the size of `object_id`. It fetches nothing, and raises `KeyError` instead."""
        return self._objects.read_header(object_id)[1]

    def get_tree_id(self, commit_id: str) -> str:
        """Return the id of the tree of `commit_id`."""
        return self.read_object(commit_id).split(maxsplit=2)[1].decode()

    def write_commit(self, content: bytes) -> str:
        """Write the encoded commit `content`, and return its id."""
        return str(self._objects.write(ObjectType.COMMIT, content))

    def create_virtual_commit(self, tree_id: str, parent_ids: Sequence[str] = ()) -> str:
        """Create a commit that only tells a merge its ancestry, and return its id."""
        timestamp = int(time.time())
        return self.write_commit(encode_commit(tree_id, [*parent_ids], "", timestamp, "", {}))

    def set_ref(self, name: str, commit_id: str) -> None:
        """Point `name`, a ref of this worktree such as `HEAD`, at `commit_id`."""
        (self._directory / name).write_text(f"{commit_id}\n")

    @contextmanager
    def graft_parents(self, grafts: Mapping[str, str]) -> Iterator[None]:
        """In the block, give each commit that is a key of `grafts` that additional parent."""
        for commit_id, parent_id in grafts.items():
            parent_line = f"\nparent {parent_id}\n".encode()
            replacement = self.read_object(commit_id).replace(b"\n", parent_line, 1)
            self.set_ref(_REPLACE_REF_BASE + commit_id, self.write_commit(replacement))
        original_git = self.git
        self.git = original_git.derive(
            environment={"GIT_REPLACE_REF_BASE": _REPLACE_REF_BASE},
            config={"core.useReplaceRefs": "true"},
        )
        try:
            yield
        finally:
            self.git = original_git
            for commit_id in grafts:
                (self._directory / _REPLACE_REF_BASE / commit_id).unlink()

    @contextmanager
    def populate_work_tree(self, files: Mapping[str, bytes]) -> Iterator[None]:
        """In the block, the working tree has `files`, a content for each relative path."""
        for path, content in files.items():
            file = self._work_tree / path
            self._repository.permissions.create_directory(file.parent)
            file.write_bytes(content)
        try:
            yield
        finally:
            shutil.rmtree(self._work_tree)
            self._repository.permissions.create_directory(self._work_tree)

    @contextmanager
    def install_commit(
        self, commit_id: str, existing_ids: Iterable[str], keep_reason: str
    ) -> Iterator[None]:
        """Copy `commit_id` into the repository as a flushed pack. The block must pin it.

        The pack has every object that the commits `existing_ids` lack. Until the block ends, a
        `.keep` file with `keep_reason` hides it from `git gc`. The caller must have exclusive use
        of `keep_reason`, because the files that killed callers left with it are deleted too.
        """
        permissions = self._repository.permissions
        revisions = "".join([f"{commit_id}\n", *(f"^{excluded}\n" for excluded in existing_ids)])
        prefix = self._directory / "pack"
        options = "--revs", "--quiet", "--missing=allow-promisor"
        pack_ids = self.git.read_text("pack-objects", *options, prefix, input=revisions.encode())
        pack_directory = self._repository.common_directory / "objects" / "pack"
        permissions.create_directory(pack_directory)
        try:
            for pack_id in pack_ids.split():
                # Git sees a pack once it has an index, so that is moved last.
                files = [Path(f"{prefix}-{pack_id}.{suffix}") for suffix in ("keep", "pack", "idx")]
                files[0].write_text(keep_reason)
                permissions.apply(files[0])
                fsync_paths(files[1:])
                for file in files:
                    file.rename(pack_directory / file.name)
            fsync_paths([pack_directory, pack_directory.parent])
            yield
        finally:
            for keep_file in pack_directory.glob("*.keep"):
                with suppress(OSError):
                    if keep_file.read_bytes() == keep_reason.encode():
                        keep_file.unlink()


def _build_overrides(config: Mapping[str, str]) -> dict[str, str]:
    """Return the settings that keep the merge options of `config`, and disable its filters.

    The options are repeated because a worktree's own configuration does not apply to another.
    """
    overrides = {}
    for key, value in config.items():
        prefix, _, name = key.rpartition(".")
        if key.startswith(("merge.", "diff.rename")):
            overrides[key] = value
        elif key.startswith("filter.") and name in _DISABLED_FILTER:
            overrides |= {f"{prefix}.{name}": value for name, value in _DISABLED_FILTER.items()}
    return overrides
