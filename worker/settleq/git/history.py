"""Commits and their changes, read with a fixed number of Git processes."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from settleq.git.staging_repository import StagingRepository

_RAW_DIFF = "diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none"
_RAW_RECORD = re.compile(r":(\d+) (\d+) (\w+) (\w+) \w\0([^\0]*)\0|(?P<commit_id>[0-9a-f]+)\0")
_TRAILER = re.compile(r"^Settleq-([\w-]+): (.*)", re.MULTILINE)


class Entry(NamedTuple):
    """A tree entry, in Git's notation. An absent entry is all zeros."""

    mode: str
    object_id: str

    @property
    def is_absent(self) -> bool:
        return self.mode == "000000"


class EntryChange(NamedTuple):
    old: Entry
    new: Entry


type Changes = dict[str, EntryChange]
"""The change of each path, which is decoded with `os.fsdecode`."""


class Commit(NamedTuple):
    id: str
    tree_id: str
    parent_ids: tuple[str, ...]
    message: str
    changes: Changes
    """The difference from the first parent."""

    @property
    def is_merge(self) -> bool:
        return len(self.parent_ids) > 1


def parse_trailers(message: str, workspace_id: str) -> dict[str, str]:
    """Return the trailers of a commit with `message` if `workspace_id` made it, or else none."""
    trailers = dict(_TRAILER.findall(message.rstrip().rpartition("\n\n")[2]))
    return trailers if trailers.get("Workspace") == workspace_id else {}


def read_commits(staging: StagingRepository, *selection: str) -> list[Commit]:
    """Return the commits that the `git rev-list` arguments `selection` select, parents first."""
    listing = staging.git.read_text(
        "rev-list", "--topo-order", "--reverse", "--parents", *selection
    )
    commits = {}
    for commit_id, *parent_ids in map(str.split, listing.splitlines()):
        message = staging.read_object(commit_id).partition(b"\n\n")[2].decode(errors="replace")
        tree_id = staging.get_tree_id(commit_id)
        commits[commit_id] = Commit(commit_id, tree_id, tuple(parent_ids), message, {})
    if commits:
        pairs = "".join(" ".join([c.id, *c.parent_ids[:1]]) + "\n" for c in commits.values())
        output = staging.git.run(*_RAW_DIFF, "--stdin", input=pairs.encode()).stdout
        changes: Changes = {}
        for record in _RAW_RECORD.finditer(os.fsdecode(output)):
            if record["commit_id"]:
                changes = commits[record["commit_id"]].changes
            else:
                changes[record[5]] = _parse_change(record)
    return list(commits.values())


def collect_changed_paths(commits: Iterable[Commit]) -> set[str]:
    """Return the paths that any of `commits` changes."""
    return {*commit.changes for commit in commits}


def diff_trees(staging: StagingRepository, old: str, new: str) -> Changes:
    """Return the changes from the tree or commit `old` to `new`."""
    output = os.fsdecode(staging.git.run(*_RAW_DIFF, old, new).stdout)
    return {record[5]: _parse_change(record) for record in _RAW_RECORD.finditer(output)}


def find_merge_bases(staging: StagingRepository, ours: str, theirs: str) -> list[str]:
    """Return the best common ancestors of the commits `ours` and `theirs`, if they have any."""
    output = staging.git.run("merge-base", "--all", ours, theirs, ok_statuses=(0, 1)).stdout
    return output.decode().split()


def is_ancestor(staging: StagingRepository, ancestor: str, descendant: str) -> bool:
    """Return whether the commit `descendant` is `ancestor`, or has it in its history."""
    arguments = "merge-base", "--is-ancestor", ancestor, descendant
    return staging.git.run(*arguments, ok_statuses=(0, 1)).returncode == 0


def replace_entries(staging: StagingRepository, tree_id: str, entries: dict[str, Entry]) -> str:
    """Write the tree `tree_id` with `entries` at their paths, and return the new tree's id."""
    records = (f"{mode} {object_id}\t{path}\0" for path, (mode, object_id) in entries.items())
    staging.git.run("read-tree", tree_id)
    staging.git.run("update-index", "-z", "--index-info", input=os.fsencode("".join(records)))
    new_tree_id = staging.git.read_text("write-tree", "--missing-ok")
    staging.git.run("read-tree", "--empty")
    return new_tree_id


def _parse_change(record: re.Match[str]) -> EntryChange:
    return EntryChange(Entry(record[1], record[3]), Entry(record[2], record[4]))
