"""Deciding the result of a sync, or why it must stop."""

import json
from bisect import bisect_left
from typing import NamedTuple

from settleq.client.sync_client import Client
from settleq.git import history
from settleq.git.branch_merge import SQUASHED_TRAILER, BranchMerge, PossibleSquash
from settleq.git.conflict_report import describe_conflicts, format_paths
from settleq.git.merge import MergeResult
from settleq.git.staging_repository import StagingRepository
from settleq.owner.ledger_queries import fetch_past_head
from settleq.protocol.errors import (
    AmbiguousSquashError,
    ArgumentError,
    MergeConflictError,
    SetupError,
)
from settleq.protocol.replies import Moved
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import Head

ASSUMED_TRAILER = "Assumed-Squash"
CONFLICTS_TRAILER = "Conflicts"


class Synced(Moved, frozen=True, kw_only=True):
    """The move of a sync. `conflicts` are the paths that it committed unresolved."""

    conflicts: tuple[str, ...] = ()
    assumed_squash: int | None = None
    """The revision that it took as squashed without evidence, because Git alone conflicted."""


class SyncOptions(NamedTuple):
    """The arguments of `Mover.sync` that decide its result."""

    name: str
    squashed: int | None = None
    not_squashed: bool = False
    markers: bool = False


class MergePlan(NamedTuple):
    """The tree and the extra trailers of a sync's merge commit."""

    tree_id: str
    trailers: dict[str, str | None]


class SyncPlanner:
    """Merges the commit `theirs` into a head of `workspace_id`, in `staging`, with `options`."""

    def __init__(
        self,
        client: Client,
        workspace_id: str,
        staging: StagingRepository,
        theirs: str,
        options: SyncOptions,
    ) -> None:
        self._client = client
        self._workspace_id = workspace_id
        self._staging = staging
        self._theirs = theirs
        self._options = options

    def plan_sync(self, head: Head) -> MergePlan | str:
        """Return the merge into `head`, or the id of the side that already contains the other.

        Raises `MergeConflictError` or `AmbiguousSquashError` if the options do not decide it.
        """
        options = self._options
        declared_id = self._resolve_squashed(head)
        base_ids = history.find_merge_bases(self._staging, head.commit, self._theirs)
        if not base_ids:
            raise SetupError(
                f"Commit {self._theirs} shares no history with the head. In a shallow clone, run"
                " `git fetch --unshallow`. To replace the head, run a forced `settleq rebase`."
            )
        if base_ids == [self._theirs]:
            return head.commit
        if base_ids == [head.commit]:
            return self._theirs

        merge = BranchMerge(self._staging, self._workspace_id, head.commit, self._theirs)
        if declared_id:
            merge.declare_squashed(declared_id)
        result = merge.compute_result()
        is_decided = declared_id is not None or options.not_squashed
        squash = None if is_decided else merge.find_possible_squash()
        revision = self._find_revision(head, squash.commit_id) if squash else None
        trailers = {SQUASHED_TRAILER: merge.squashed_commit_id}
        has_clean_squash = squash is not None and revision is not None and squash.result.is_clean
        if not (result.is_clean or has_clean_squash or options.markers):
            raise self._build_conflict_error(head, result, squash, revision)
        if squash and revision:
            if paths := self._find_differing_paths(result, squash.result):
                raise self._build_ambiguity_error(paths, revision)
            if has_clean_squash and not result.is_clean:  # Only this reading has a result.
                result = squash.result
                trailers = {SQUASHED_TRAILER: squash.commit_id, ASSUMED_TRAILER: str(revision)}
        if not result.is_clean:
            trailers[CONFLICTS_TRAILER] = json.dumps(result.conflicted_paths)
        return MergePlan(result.tree_id, trailers)

    def _resolve_squashed(self, head: Head) -> str | None:
        """Return the commit of the revision `squashed`, if that option is set."""
        revision = self._options.squashed
        if revision is None:
            return None
        if not 0 < revision <= head.revision:
            raise ArgumentError(
                f"`squashed` must be at least 1 and at most the head's revision {head.revision},"
                f" got {revision}.",
                parameter="squashed",
            )
        commit_id = self._fetch_commit_id(revision)
        if not history.is_ancestor(self._staging, commit_id, head.commit):
            raise ArgumentError(
                f"`squashed` is {revision}, but a forced rebase has dropped that revision from the"
                " head's history. Pass a later one.",
                parameter="squashed",
            )
        return commit_id

    def _find_revision(self, head: Head, commit_id: str) -> int | None:
        """Return the revision of `commit_id`, an ancestor of `head`, unless it was never a head."""
        revision = bisect_left(
            range(head.revision),
            True,
            lo=1,
            key=lambda n: history.is_ancestor(self._staging, commit_id, self._fetch_commit_id(n)),
        )
        return revision if self._fetch_commit_id(revision) == commit_id else None

    def _fetch_commit_id(self, revision: int) -> str:
        return fetch_past_head(self._client, self._workspace_id, revision).commit

    def _find_differing_paths(self, first: MergeResult, second: MergeResult) -> list[str]:
        """Return the paths that both results have merged cleanly, but differently."""
        changes = history.diff_trees(self._staging, first.tree_id, second.tree_id)
        return sorted(changes.keys() - {*first.conflicted_paths, *second.conflicted_paths})

    def _build_conflict_error(
        self, head: Head, result: MergeResult, squash: PossibleSquash | None, revision: int | None
    ) -> MergeConflictError:
        paths = result.conflicted_paths
        message = f"The merge conflicts in {format_paths(paths)}, so nothing was merged."
        if squash and revision and len(squash.result.conflicted_paths) < len(paths):
            message += (
                f" {quote_truncated(self._options.name)} seems to have squashed revision"
                f" {revision}. If it has, pass `squashed` {revision}."
            )
        message += (
            " To commit the conflicts for an agent to resolve, pass `markers`. Or merge the"
            " workspace's branch into yours with Git, and sync the result."
        )
        details = describe_conflicts(self._staging, head.commit, result)
        return MergeConflictError(paths, details, message)

    def _build_ambiguity_error(self, paths: list[str], revision: int) -> AmbiguousSquashError:
        return AmbiguousSquashError(
            paths,
            revision,
            f"{quote_truncated(self._options.name)} has the changes of revision {revision} without"
            f" their trailers, and the merge of {format_paths(paths)} depends on"
            f" why, so nothing was merged. If it squashed them, pass `squashed` {revision} to keep"
            " what either side has changed since. If it made them itself, pass `not_squashed` to"
            " get Git's own merge.",
        )
