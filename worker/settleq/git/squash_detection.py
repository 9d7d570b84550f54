"""Recognising a possible squash by its content. That is never evidence, only a reason to ask.

A file's checksum is the sum of the hashes of its pairs of adjacent lines. An edit then changes the
checksum by the same amount whatever else the file contains, so the edits of many commits add up,
and one dictionary lookup compares a commit of the other branch with every accepted revision.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from settleq.git import history
from settleq.git.history import Changes, Commit, Entry
from settleq.git.staging_repository import StagingRepository

_MAX_BLOB_SIZE = 1 << 20
"""The checksum of a larger blob is the hash of its id."""


def find_possible_squash(
    staging: StagingRepository,
    base: str,
    our_commits: Sequence[Commit],
    their_commits: Sequence[Commit],
) -> int:
    """Return the length of the prefix of `our_commits` that `their_commits` may have squashed.

    A commit may be a squash if, in the files that `our_commits` change, it makes exactly their
    changes since the commit `base` or since the previous such commit.
    """
    our_paths = history.collect_changed_paths(c for c in our_commits if not c.is_merge)
    their_paths = history.collect_changed_paths(their_commits)
    if our_paths.isdisjoint(their_paths):
        return 0
    checksums = _Checksums(staging, _follow_renames(our_paths, their_commits), their_paths)

    # Counting back from the head leaves out whatever `base` already has.
    total = checksums.compute_delta(history.diff_trees(staging, base, our_commits[-1].id))
    lengths_by_total: defaultdict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(our_commits))):
        if not our_commits[index].is_merge:
            lengths_by_total[total].append(index + 1)
            total -= checksums.compute_delta(our_commits[index].changes)
    for lengths in lengths_by_total.values():
        lengths.reverse()

    prefix_length = prefix_total = 0
    for commit in their_commits:
        delta = checksums.compute_delta(commit.changes)
        for total in (prefix_total + delta, delta) if delta else ():
            lengths = lengths_by_total.get(total, [])
            if lengths and lengths[-1] > prefix_length:
                prefix_length = lengths[bisect_left(lengths, prefix_length + 1)]
                prefix_total = total
                break
    return prefix_length


def _follow_renames(paths: set[str], commits: Sequence[Commit]) -> set[str]:
    """Return `paths`, and those to which `commits` move them unchanged, as a squash would."""
    paths = set(paths)
    for commit in commits:
        changes = commit.changes.items()
        deleted = {old for path, (old, new) in changes if new.is_absent and path in paths}
        paths.update(path for path, (old, new) in changes if old.is_absent and new in deleted)
    return paths


class _Checksums:
    """Checksums of the files at `paths`. Only those in `their_paths` need their content read."""

    def __init__(self, staging: StagingRepository, paths: set[str], their_paths: set[str]) -> None:
        self._staging = staging
        self._paths = paths
        self._their_paths = their_paths
        self._blob_checksums: dict[str, int] = {}

    def compute_delta(self, changes: Changes) -> int:
        return sum(
            self._compute_checksum(path, new) - self._compute_checksum(path, old)
            for path, (old, new) in changes.items()
            if path in self._paths
        )

    def _compute_checksum(self, path: str, entry: Entry) -> int:
        if entry.is_absent:
            return 0
        if path not in self._their_paths:
            return hash((path, entry))
        if entry.object_id not in self._blob_checksums:
            self._blob_checksums[entry.object_id] = self._compute_blob_checksum(entry.object_id)
        return hash(f"{entry.mode} {path}") + self._blob_checksums[entry.object_id]

    def _compute_blob_checksum(self, object_id: str) -> int:
        with suppress(KeyError):  # A submodule's commit, or a blob that is not fetched.
            if self._staging.get_object_size(object_id) <= _MAX_BLOB_SIZE:
                lines = [b"", *self._staging.read_object(object_id).split(b"\n"), b""]
                return sum(map(hash, map(b"\n".join, pairwise(lines))))
        return hash(object_id)
