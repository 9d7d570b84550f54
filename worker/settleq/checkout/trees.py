"""Comparing, editing and merging the trees in a checkout's object database."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from settleq.git.command import GitCommand

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
FILE_MODE, EXECUTABLE_MODE, SYMLINK_MODE, GITLINK_MODE = 0o100644, 0o100755, 0o120000, 0o160000
_NULL_ID = "0" * 40
_READ_BYTES = 1024 * 1024

type Entry = tuple[int, str]
"""A mode and an object id."""


class TreeChange(NamedTuple):
    """The entry at `path` before and after a change. None means absent."""

    path: str
    old: Entry | None
    new: Entry | None

    def invert(self) -> TreeChange:
        return TreeChange(self.path, self.new, self.old)


class TreeStore:
    """The objects of the repository of `git`. Temporary indexes go in `scratch_directory`."""

    def __init__(self, git: GitCommand, scratch_directory: Path) -> None:
        self._git = git
        self._scratch_directory = scratch_directory

    def diff_trees(self, old_tree: str, new_tree: str, *arguments: str) -> list[TreeChange]:
        """Return the changes from `old_tree` to `new_tree` that `git diff-tree` selects."""
        if old_tree == new_tree:
            return []
        return read_changes(self._git, "diff-tree", "-r", old_tree, new_tree, *arguments)

    def list_entries(self, tree: str) -> dict[str, Entry]:
        """Return every entry of `tree` that is not a directory, by its path."""
        return {path: new for path, _, new in self.diff_trees(EMPTY_TREE, tree) if new}

    def apply_changes(self, tree: str, changes: Sequence[TreeChange]) -> str:
        """Return `tree` with the new entries of `changes`."""
        if not changes:
            return tree
        git = self.load_index(tree)
        write_index_changes(git, changes)
        return git.read_text("write-tree")

    def load_index(self, tree: str) -> GitCommand:
        """Read `tree` into a temporary index, and return a command that uses it."""
        git = select_index(self._git, self.allocate_path())
        git.run("read-tree", tree)
        return git

    def allocate_path(self) -> Path:
        """Return an unused path, which is deleted when the checkout is closed."""
        return self._scratch_directory / uuid4().hex

    def create_commit(self, tree: str, parents: Iterable[str], message: str) -> str:
        options = [part for parent in dict.fromkeys(parents) for part in ("-p", parent)]
        return self._git.read_text("commit-tree", "--no-gpg-sign", *options, "-m", message, tree)

    def read_sizes(self, blob_ids: Sequence[str]) -> dict[str, int]:
        """Return the size in bytes of each of `blob_ids`."""
        if not blob_ids:
            return {}
        sizes = self._git.read_text(
            "cat-file", "--batch-check=%(objectsize)", "--buffer", input=_join_lines(blob_ids)
        )
        return dict(zip(blob_ids, map(int, sizes.split()), strict=True))

    def iter_contents(self, blob_ids: Iterable[str]) -> Iterator[bytes]:
        """Yield the bytes of `blob_ids` in order, in pieces of a bounded size."""
        request_file = self.allocate_path()
        request_file.write_bytes(_join_lines(blob_ids))
        arguments = ("cat-file", "--batch=%(objectsize)", "--buffer")
        with (
            request_file.open("rb") as requests,
            self._git.open_process(*arguments, stdin=requests) as (_, stdout),
        ):
            for header in stdout:
                remaining_bytes = int(header)
                while piece := stdout.read(min(remaining_bytes, _READ_BYTES)):
                    remaining_bytes -= len(piece)
                    yield piece
                stdout.readline()


def select_index(git: GitCommand, index_file: Path) -> GitCommand:
    """Return a copy of `git` that uses `index_file`."""
    return git.derive(environment={"GIT_INDEX_FILE": str(index_file)})


def read_changes(git: GitCommand, subcommand: str, *arguments: str) -> list[TreeChange]:
    """Run the plumbing diff `subcommand`, and parse its raw output."""
    fields = read_fields(git, subcommand, "--no-renames", "--ignore-submodules=none", *arguments)
    changes = []
    for header, path in batched(fields, 2, strict=True):
        old_mode, new_mode, old_id, new_id, _ = header[1:].split()
        changes.append(
            TreeChange(path, _parse_entry(old_mode, old_id), _parse_entry(new_mode, new_id))
        )
    return changes


def read_fields(
    git: GitCommand, subcommand: str, *arguments: str, paths: Iterable[str] = ()
) -> list[str]:
    """Run `subcommand` with `-z` and the input `paths`, and return the fields of its output."""
    return split_fields(git.run(subcommand, "-z", *arguments, input=join_fields(paths)).stdout)


def split_fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def join_fields(fields: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{field}\0" for field in fields))


def write_index_changes(
    git: GitCommand, changes: Iterable[TreeChange], extra_records: Iterable[str] = ()
) -> None:
    """Set the new entries of `changes` in the index of `git`, and then `extra_records`."""
    records = (_format_index_record(change.path, change.new) for change in changes)
    if data := join_fields([*records, *extra_records]):
        git.run("update-index", "-z", "--index-info", input=data)


def _format_index_record(path: str, entry: Entry | None, stage: int = 0) -> str:
    """Return the input of `git update-index --index-info` that sets or removes `path`."""
    mode, object_id = entry or (0, _NULL_ID)
    return f"{mode:o} {object_id} {stage}\t{path}"


def iter_conflict_records(path: str, stages: dict[int, Entry]) -> Iterator[str]:
    """Yield the index records that make `path` unmerged, if it has `stages`."""
    if stages:
        yield _format_index_record(path, None)
    for stage, entry in stages.items():
        yield _format_index_record(path, entry, stage)


def parse_index_records(records: Iterable[str]) -> dict[str, dict[int, Entry]]:
    """Return the entries in `records`, which `git ls-files --stage` prints, by path and stage."""
    stages: dict[str, dict[int, Entry]] = {}
    for record in records:
        header, _, path = record.partition("\t")
        mode, object_id, stage = header.split()
        stages.setdefault(path, {})[int(stage)] = (int(mode, 8), object_id)
    return stages


def format_path(path: str) -> str:
    """Return `path` as valid Unicode, with an escape for each undecodable byte."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _parse_entry(mode: str, object_id: str) -> Entry | None:
    return (number, object_id) if (number := int(mode, 8)) else None


def _join_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
