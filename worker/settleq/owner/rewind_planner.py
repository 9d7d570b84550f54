"""What a rewind across syncs and rebases would revert, and the tree that avoids reverting it.

The merged commits stay in the history, so Git would treat their reversal as the workspace's own
change: no later sync would restore them, and a merge would delete them from their own branch.
"""

import json
from bisect import bisect_left
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from settleq.client.sync_client import Client
from settleq.git import history, merge
from settleq.git.conflict_report import describe_conflicts, format_paths
from settleq.git.staging_repository import StagingRepository
from settleq.owner.ledger_queries import fetch_past_head
from settleq.owner.sync_planner import CONFLICTS_TRAILER
from settleq.protocol.errors import MergeConflictError
from settleq.protocol.values import Head

REWOUND_TRAILER = "Rewound-To"
"""Marks a rewind that keeps merged changes, which starts an epoch but merges nothing."""


class _Span(NamedTuple):
    """Consecutive revisions. After `first`, each is the workspace's own change."""

    first: Head
    last: Head


class RewindPlanner:
    """The rewind of `workspace_id` from `head` to the earlier `target`, examined in `staging`."""

    def __init__(
        self,
        client: Client,
        workspace_id: str,
        staging: StagingRepository,
        head: Head,
        target: Head,
    ) -> None:
        self._client = client
        self._workspace_id = workspace_id
        self._staging = staging
        self._head = head
        self._target = target

    def find_reverted_paths(self) -> list[str]:
        """Return the paths at which the target's tree lacks a change that was merged since."""
        staging, target = self._staging, self._target
        merged_paths: set[str] = set()
        pairs = []
        for span, previous_span in pairwise(self._spans):
            previous_id, commit_id = previous_span.last.commit, span.first.commit
            commit = self._read_commit(span.first)
            merged_paths.update(history.diff_trees(staging, previous_id, commit_id))
            # A sync changes nothing where both sides had made the same change.
            is_sync = commit.is_merge and commit.parent_ids[0] == previous_id
            pairs.append((target.commit, commit.parent_ids[1] if is_sync else commit_id))
        if not pairs:
            return []
        for result in merge.merge_commit_pairs(staging, pairs):
            merged_paths.update(history.diff_trees(staging, target.tree, result.tree_id))
            merged_paths.update(result.conflicted_paths)
        return sorted(
            merged_paths & history.diff_trees(staging, self._head.tree, target.tree).keys()
        )

    def revert_own_changes(self) -> str:
        """Return the head's tree without the workspace's own changes since the target.

        Raises `MergeConflictError` if a merged change depends on one of them, or if one of them
        has resolved a conflict that a sync committed.
        """
        tree_id: str = self._head.tree
        for first, last in self._spans:
            if first.tree == last.tree:
                continue
            ours, theirs = merge.build_pair(self._staging, last.tree, tree_id, first.tree)
            result = merge.merge_commits(self._staging, ours, theirs)
            if not result.is_clean:
                raise MergeConflictError(
                    result.conflicted_paths,
                    describe_conflicts(self._staging, ours, result),
                    f"Merged changes conflict with reverting revisions {first.revision + 1} to"
                    f" {last.revision}, so nothing was rewound. Edit those paths instead, or pass"
                    " `force` in place of `keep_merged` to revert the merged changes too.",
                )
            tree_id = result.tree_id
        self._validate_resolutions_kept(tree_id)
        return tree_id

    def _validate_resolutions_kept(self, tree_id: str) -> None:
        """Raise `MergeConflictError` if `tree_id` restores conflicts that a sync committed."""
        changed_paths = history.diff_trees(self._staging, self._head.tree, tree_id).keys()
        for sync, _ in self._spans[:-1]:
            trailers = history.parse_trailers(self._read_commit(sync).message, self._workspace_id)
            if paths := sorted(changed_paths & json.loads(trailers.get(CONFLICTS_TRAILER, "[]"))):
                raise MergeConflictError(
                    paths,
                    [],
                    f"Revision {sync.revision} committed conflicts in {format_paths(paths)}."
                    " Reverting the later edits would restore them, so nothing was rewound. Edit"
                    " those paths instead, or pass `force` in place of `keep_merged` to revert the"
                    " merged changes too.",
                )

    @cached_property
    def _spans(self) -> list[_Span]:
        """The revisions from the target to the head, split at each merge, newest first."""
        spans, last = [], self._head
        for epoch in range(self._head.epoch, self._target.epoch, -1):
            first_revision = bisect_left(
                range(last.revision),
                epoch,
                lo=self._target.revision,
                key=lambda revision: self._fetch_head(revision).epoch,
            )
            first, previous = map(self._fetch_head, (first_revision, first_revision - 1))
            if not self._is_rewind(first, previous):
                spans.append(_Span(first, last))
                last = previous
        return [*spans, _Span(self._target, last)]

    def _is_rewind(self, head: Head, previous: Head) -> bool:
        """Return whether `head` is a rewind of `previous`, and not a rebase on some other one."""
        commit = self._read_commit(head)
        trailers = history.parse_trailers(commit.message, self._workspace_id)
        return REWOUND_TRAILER in trailers and commit.parent_ids == (previous.commit,)

    def _read_commit(self, head: Head) -> history.Commit:
        return history.read_commits(self._staging, "--no-walk", head.commit)[0]

    def _fetch_head(self, revision: int) -> Head:
        return fetch_past_head(self._client, self._workspace_id, revision)
