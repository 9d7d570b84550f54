"""What a checkout records about itself, including the steps that a killed run has left undone."""

import json
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from settleq.checkout.trees import Entry
from settleq.git.fsync import fsync_paths
from settleq.protocol.errors import SetupError
from settleq.protocol.values import Head, RepositoryId


class Base(Struct, frozen=True):
    """The commit against which local changes are measured.

    It is the commit of `head`, the last one that was checked out, or else a local commit. That adds
    what was submitted since, and reverts the paths that could not be updated.
    """

    commit: str
    tree: str
    head: Head

    @classmethod
    def from_head(cls, head: Head) -> Base:
        return cls(head.commit, head.tree, head)


class Conflict(Struct, frozen=True):
    """A path's index entries by stage, and the `result` that the merge left in the working tree."""

    stages: dict[int, Entry]
    result: Entry | None


class FileUpdate(Struct, frozen=True, omit_defaults=True):
    """The replacement of what is at `path`, if that still has the fingerprint `old`.

    `new` is the fingerprint of the replacement. None means absent. `holds_local_change` marks the
    deletion of a file whose local change the merge has moved to another path.
    """

    path: str
    old: str | None
    new: str | None
    holds_local_change: bool = False


class PendingUpdate(Struct, frozen=True, tag="update"):
    """An update from `base`, or from nothing, to `head`, with new files in `directory_name`."""

    base: Base | None
    head: Head
    directory_name: str
    files: list[FileUpdate]
    skipped: dict[str, str] = {}
    conflicts: dict[str, Conflict] = {}


class Submission(Struct, frozen=True):
    """The local changes from `base` to `tree`."""

    base: Base
    tree: str
    head_tree: str
    index_tree: str
    """The trees of HEAD and of the index when the changes were staged."""
    new_head_tree: str
    """`head_tree` with the submitted paths."""


class PendingSubmit(Struct, frozen=True, tag="submit"):
    """A `submission` that may have been sent as `operation`. `commit` has its tree."""

    operation: str
    submission: Submission
    commit: str


class State(Struct):
    workspace: str
    repository: RepositoryId
    base: Base | None = None
    """The latest base, or None until the first update has finished."""
    fetched: Head | None = None
    """The head that was fetched last, all of whose objects are present."""
    pending: PendingUpdate | PendingSubmit | None = None
    conflicts: dict[str, Entry | None] = {}
    """The `result` of each conflict of the last update."""
    has_had_conflicts: bool = False


def load_state(path: Path) -> State | None:
    """Return the state in the file `path`, or None if there is none. Raises `SetupError`."""
    try:
        # msgspec's JSON cannot hold the lone surrogates of an undecodable path.
        return msgspec.convert(json.loads(path.read_bytes()), State, str_keys=True)
    except FileNotFoundError:
        return None
    except ValueError, msgspec.ValidationError:
        raise SetupError(
            f"{path} is corrupt. Check out into a new directory, and copy your changes there."
        ) from None


def save_state(path: Path, state: State) -> None:
    replace_file(path, json.dumps(msgspec.to_builtins(state)).encode())


def replace_file(path: Path, content: bytes) -> None:
    """Atomically and durably give `path` that `content`. The caller holds the checkout's lock."""
    temporary_file = path.with_name(f"{path.name}.settleq")
    with temporary_file.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_file.replace(path)
    fsync_paths([path.parent])
