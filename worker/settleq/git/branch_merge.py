"""Merging a branch into a workspace's head, when that branch may have squashed part of it.

A squash leaves no ancestry, so Git would conflict with later edits of the same lines, and restore
what an agent has since removed. Evidence of a squash therefore becomes ancestry: the squashed
commit is grafted onto the branch, and Git merges as if it had been merged. Nothing else changes
Git's result.

A sync's commit records its graft in a trailer, so that later syncs examine only newer commits.
"""

from typing import NamedTuple

from settleq.git import history, merge, squash_evidence
from settleq.git.merge import MergeResult
from settleq.git.squash_detection import find_possible_squash
from settleq.git.squash_evidence import Patch
from settleq.git.staging_repository import StagingRepository

SQUASHED_TRAILER = "Squashed"
_MAX_RECORDED_GRAFTS = 32
"""An older graft matters only to a squash that is as many syncs behind the head."""


class PossibleSquash(NamedTuple):
    """A commit that the branch may have squashed, and the merge that would follow from that."""

    commit_id: str
    result: MergeResult


class BranchMerge:
    """The merge of the commit `theirs` into `ours`, the head of `workspace_id`.

    The two must have a common ancestor, and neither may contain the other.
    """

    def __init__(
        self, staging: StagingRepository, workspace_id: str, ours: str, theirs: str
    ) -> None:
        self._staging = staging
        self._ours = ours
        self._theirs = theirs
        self._recorded_grafts = _read_recorded_grafts(staging, workspace_id, ours, theirs)
        exclusions = (f"^{commit_id}" for commit_id in [theirs, *self._recorded_grafts.values()])
        self._our_commits = history.read_commits(staging, ours, *exclusions)
        self._their_commits = history.read_commits(staging, theirs, f"^{ours}")
        self._evidence = squash_evidence.find_squash_evidence(
            staging, workspace_id, self._our_commits, self._their_commits
        )

    @property
    def squashed_commit_id(self) -> str | None:
        """The last accepted commit that the branch has squashed since the previous sync."""
        return self._get_last_id(self._evidence.squashed_count)

    def declare_squashed(self, commit_id: str) -> None:
        """Add the evidence that the branch has taken the accepted commits up to `commit_id`.

        A change of a file that the branch has never changed is still not taken.
        """
        counts = {commit.id: index + 1 for index, commit in enumerate(self._our_commits)}
        if counts.get(commit_id, 0) <= self._evidence.squashed_count:
            return
        with self._staging.graft_parents(self._build_grafts(self._evidence.squashed_count)):
            (trial,) = merge.merge_commit_pairs(self._staging, [(self._theirs, commit_id)])
        their_paths = history.collect_changed_paths(self._their_commits)
        correction = squash_evidence.find_correction(
            self._staging,
            self._staging.get_tree_id(self._theirs),
            trial,
            lambda p: p not in their_paths,
        )
        self._evidence = self._evidence._replace(squashed_count=counts[commit_id])
        self._evidence.corrections.extend([correction] if correction else [])

    def compute_result(self) -> MergeResult:
        """Merge by the evidence. Without any, the result is that of `git merge`."""
        return self._merge_after_squash(self._evidence.squashed_count)

    def find_possible_squash(self) -> PossibleSquash | None:
        """Return a squash beyond the evidence that the branch's content suggests, if any."""
        known_count, squash_ids, _, _ = self._evidence
        their_commits = [commit for commit in self._their_commits if commit.id not in squash_ids]
        if not their_commits or known_count == len(self._our_commits):
            return None
        with self._staging.graft_parents(self._build_grafts(known_count)):
            base_tree_id = self._merge_bases()
        our_commits = self._our_commits[known_count:]
        count = find_possible_squash(self._staging, base_tree_id, our_commits, their_commits)
        if not count:
            return None
        result = self._merge_after_squash(known_count + count)
        return PossibleSquash(our_commits[count - 1].id, result)

    def _merge_after_squash(self, squashed_count: int) -> MergeResult:
        staging, ours, theirs = self._staging, self._ours, self._theirs
        picked_indexes = {i for i in self._evidence.picked_indexes if i >= squashed_count}
        if not squashed_count and not picked_indexes:
            return merge.merge_commits(staging, ours, theirs)
        with staging.graft_parents(self._build_grafts(squashed_count)):
            if picked_indexes or self._evidence.corrections:
                base_id = self._create_patched_base(picked_indexes)
                ours = staging.create_virtual_commit(self._staging.get_tree_id(ours), [base_id])
                theirs = staging.create_virtual_commit(self._staging.get_tree_id(theirs), [base_id])
            return merge.merge_commits(staging, ours, theirs)

    def _create_patched_base(self, picked_indexes: set[int]) -> str:
        """Create a merge base that lacks what squashes left out, and has the cherry-picks."""
        tree_id = self._merge_bases()
        for correction in self._evidence.corrections:
            # Conflict markers in a base make the file conflict, unless both sides are equal.
            tree_id = self._apply_patch(tree_id, correction).tree_id
        for indexes in squash_evidence.split_linear_ranges(self._our_commits, picked_indexes):
            first, last = self._our_commits[indexes[0]], self._our_commits[indexes[-1]]
            patch = Patch(self._staging.get_tree_id(first.parent_ids[0]), last.tree_id)
            if (result := self._apply_patch(tree_id, patch)).is_clean:
                tree_id = result.tree_id
        return self._staging.create_virtual_commit(tree_id)

    def _merge_bases(self) -> str:
        """Return the tree that Git merges over: that of the merge base, or a merge of several."""
        base_id, *other_ids = history.find_merge_bases(self._staging, self._ours, self._theirs)
        for other_id in other_ids:
            (result,) = merge.merge_commit_pairs(self._staging, [(base_id, other_id)])
            base_id = self._staging.create_virtual_commit(result.tree_id, [base_id, other_id])
        return self._staging.get_tree_id(base_id)

    def _apply_patch(self, tree_id: str, patch: Patch) -> MergeResult:
        pair = merge.build_pair(self._staging, patch.old_tree_id, tree_id, patch.new_tree_id)
        return merge.merge_commit_pairs(self._staging, [pair])[0]

    def _build_grafts(self, squashed_count: int) -> dict[str, str]:
        squashed_id = self._get_last_id(squashed_count)
        return self._recorded_grafts | ({self._theirs: squashed_id} if squashed_id else {})

    def _get_last_id(self, count: int) -> str | None:
        return self._our_commits[count - 1].id if count else None


def _read_recorded_grafts(
    staging: StagingRepository, workspace_id: str, ours: str, theirs: str
) -> dict[str, str]:
    """Return the squashed commit for each ancestor of `theirs` that a sync recorded one for."""
    pattern = f"--grep=^Settleq-{SQUASHED_TRAILER}: "
    selection = "--merges", pattern, f"--max-count={_MAX_RECORDED_GRAFTS}", ours, f"^{theirs}"
    syncs = history.read_commits(staging, *selection)
    if not syncs:
        return {}
    unmerged_ids = set(staging.git.read_text("rev-list", ours, f"^{theirs}").split())
    grafts = {}
    for sync in syncs:
        squashed_id = history.parse_trailers(sync.message, workspace_id).get(SQUASHED_TRAILER, "")
        if squashed_id in unmerged_ids and sync.parent_ids[1] not in unmerged_ids:
            grafts[sync.parent_ids[1]] = squashed_id
    return grafts
