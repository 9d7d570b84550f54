"""Which accepted commits another branch has taken without their ancestry, by its own messages.

A squash, a rebase and a cherry-pick all copy a commit's trailers. A message that names accepted
commits counts only as far as its commit has their changes, which a trial merge verifies.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from settleq.git import history, merge
from settleq.git.history import Commit
from settleq.git.merge import MergeResult
from settleq.git.staging_repository import StagingRepository

_QUOTED_TRAILER = re.compile(r"^[ \t>*-]*Settleq-(\w+): *(\S+)", re.MULTILINE)
_QUOTED_COMMIT_ID = re.compile(r"^(?:\(cherry picked from )?commit ([0-9a-f]{40})", re.MULTILINE)


class Patch(NamedTuple):
    """The change from one tree to another."""

    old_tree_id: str
    new_tree_id: str


class SquashEvidence(NamedTuple):
    """What the other branch has of a list of accepted commits."""

    squashed_count: int
    """The length of the prefix that it has taken."""
    squash_ids: set[str]
    """Its commits that took that prefix."""
    corrections: list[Patch]
    """Each removes from the prefix the changes that a squash left out."""
    picked_indexes: set[int]
    """The accepted commits that it took without all of their predecessors."""


class _Claim(NamedTuple):
    """That the other branch's `commit` takes the accepted commits at `indexes`."""

    commit: Commit
    indexes: range
    extends_prefix: bool


def find_squash_evidence(
    staging: StagingRepository,
    workspace_id: str,
    our_commits: Sequence[Commit],
    their_commits: Sequence[Commit],
) -> SquashEvidence:
    """Return what `their_commits` have taken of `our_commits`, which `workspace_id` accepted."""
    identities = _CommitIdentities(workspace_id, our_commits)
    false_ids: set[str] = set()
    while True:
        candidates = [commit for commit in their_commits if commit.id not in false_ids]
        claims = list(_iter_claims(identities, our_commits, candidates))
        pairs = [_build_trial_pair(staging, our_commits, c, c.commit.id) for c in claims]
        trials = list(zip(claims, merge.merge_commit_pairs(staging, pairs), strict=True))
        rejected_ids = _find_false_claims(staging, our_commits, trials)
        if not rejected_ids:
            return _summarize_trials(staging, trials)
        false_ids |= rejected_ids  # Each later trial has assumed these claims, so it is repeated.


def find_correction(
    staging: StagingRepository,
    tree_id: str,
    trial: MergeResult,
    is_included: Callable[[str], bool] = lambda _: True,
) -> Patch | None:
    """Return the patch that removes what `trial`, a merge into `tree_id`, has added cleanly.

    It covers the paths for which `is_included` is true. Where `trial` has a conflict, the other
    branch has resolved or revised the change, and has not left it out.
    """
    if trial.tree_id == tree_id:
        return None
    conflicted_paths = set(trial.conflicted_paths)
    entries = {
        path: change.new
        for path, change in history.diff_trees(staging, tree_id, trial.tree_id).items()
        if path not in conflicted_paths and is_included(path)
    }
    return Patch(history.replace_entries(staging, tree_id, entries), tree_id) if entries else None


class _CommitIdentities:
    """The trailers and the ids by which a message can name each of `commits`."""

    def __init__(self, workspace_id: str, commits: Sequence[Commit]) -> None:
        self._workspace_id = workspace_id
        self._trailers = [history.parse_trailers(c.message, workspace_id) for c in commits]
        self._index_by_id = {commit.id: index for index, commit in enumerate(commits)}
        self._index_by_operation = {
            trailers["Operation"]: index
            for index, trailers in enumerate(self._trailers)
            if "Operation" in trailers
        }

    def has_trailers(self, index: int) -> bool:
        return "Operation" in self._trailers[index]

    def find_named_indexes(self, message: str) -> set[int]:
        values: defaultdict[str, set[str]] = defaultdict(set)
        for key, value in _QUOTED_TRAILER.findall(message):
            values[key].add(value)
        if self._workspace_id not in values["Workspace"]:
            return set()
        # Another ledger can repeat an operation's id, but not its dispatch.
        dispatches = {None, *values["Dispatch"]}
        indexes = {
            index
            for index in map(self._index_by_operation.get, values["Operation"])
            if index is not None
            and (not values["Dispatch"] or self._trailers[index].get("Dispatch") in dispatches)
        }
        commit_ids = _QUOTED_COMMIT_ID.findall(message)
        return indexes | {self._index_by_id[id] for id in commit_ids if id in self._index_by_id}


def _iter_claims(
    identities: _CommitIdentities, our_commits: Sequence[Commit], their_commits: Sequence[Commit]
) -> Iterator[_Claim]:
    named_indexes: set[int] = set()
    prefix_length = next_index = 0
    for commit in their_commits:
        new_indexes = identities.find_named_indexes(commit.message) - named_indexes
        named_indexes |= new_indexes
        start = prefix_length
        for index in range(next_index, len(our_commits)):
            # A rebase drops merges, and no message can name a commit that has no trailers.
            if index in named_indexes:
                prefix_length = index + 1
            elif identities.has_trailers(index) and not our_commits[index].is_merge:
                break
            next_index = index + 1
        if prefix_length > start:
            yield _Claim(commit, range(start, prefix_length), extends_prefix=True)
        picked_indexes = {index for index in new_indexes if index >= prefix_length}
        for indexes in split_linear_ranges(our_commits, picked_indexes):
            yield _Claim(commit, indexes, extends_prefix=False)


def split_linear_ranges(commits: Sequence[Commit], indexes: set[int]) -> list[range]:
    """Group `indexes` of `commits` into ranges in which each commit is the parent of the next.

    Merges and root commits are left out, because they have no single patch.
    """
    ranges: list[range] = []
    for index in sorted(indexes):
        parent_ids = commits[index].parent_ids
        if ranges and ranges[-1].stop == index and parent_ids == (commits[index - 1].id,):
            ranges[-1] = range(ranges[-1].start, index + 1)
        elif len(parent_ids) == 1:
            ranges.append(range(index, index + 1))
    return ranges


def _build_trial_pair(
    staging: StagingRepository, our_commits: Sequence[Commit], claim: _Claim, commit_id: str
) -> tuple[str, str]:
    """Return two commits whose merge adds the changes of `claim` to the tree of `commit_id`."""
    indexes = claim.indexes
    if split_linear_ranges(our_commits, set(indexes)) == [indexes]:
        parent_ids = our_commits[indexes.start].parent_ids
    else:  # The range has a sync, so Git must find the base in the history of `commit_id`.
        previous_ids = [our_commits[indexes.start - 1].id] if indexes.start else []
        parent_ids = (commit_id, *previous_ids)
    virtual_id = staging.create_virtual_commit(staging.get_tree_id(commit_id), parent_ids)
    return virtual_id, our_commits[indexes[-1]].id


def _find_false_claims(
    staging: StagingRepository,
    our_commits: Sequence[Commit],
    trials: list[tuple[_Claim, MergeResult]],
) -> set[str]:
    """Return the commits of `trials` that quote trailers, and have not taken those changes."""
    false_ids, suspects = set(), []
    for claim, trial in trials:
        commit, indexes, _ = claim
        claimed_paths = history.collect_changed_paths(our_commits[indexes.start : indexes.stop])
        is_incomplete = trial.is_clean and trial.tree_id != commit.tree_id
        if not commit.parent_ids or (is_incomplete and claimed_paths.isdisjoint(commit.changes)):
            false_ids.add(commit.id)
        elif untouched_paths := trial.conflicted_paths - commit.changes.keys():
            suspects.append((claim, untouched_paths))
    # A commit has not resolved a conflict that its parent has too, in a file that it leaves alone.
    pairs = [
        _build_trial_pair(staging, our_commits, c, c.commit.parent_ids[0]) for c, _ in suspects
    ]
    for (claim, paths), trial in zip(
        suspects, merge.merge_commit_pairs(staging, pairs), strict=True
    ):
        if not paths.isdisjoint(trial.conflicted_paths):
            false_ids.add(claim.commit.id)
    return false_ids


def _summarize_trials(
    staging: StagingRepository, trials: list[tuple[_Claim, MergeResult]]
) -> SquashEvidence:
    evidence = SquashEvidence(0, set(), [], set())
    for (commit, indexes, extends_prefix), trial in trials:
        correction = find_correction(staging, commit.tree_id, trial)
        if extends_prefix:
            evidence = evidence._replace(squashed_count=indexes.stop)
            evidence.squash_ids.add(commit.id)
            evidence.corrections.extend([correction] if correction else [])
        elif correction is None:
            evidence.picked_indexes.update(indexes)
    return evidence
