"""Rewinding, rebasing and syncing a workspace. Each pins a commit, and then sends a signed move.

A `Mover` runs independently of the owner, which publishes the new head like any other.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Concatenate

from settleq.client.sync_client import Client
from settleq.client.type_validation import validate_arguments
from settleq.git import history
from settleq.git.conflict_report import format_paths
from settleq.git.repository import Repository
from settleq.owner.branch_publisher import get_branch_name
from settleq.owner.ledger_queries import fetch_past_head, fetch_validated_state
from settleq.owner.move_directory import MoveDirectory, clean_up_killed_moves
from settleq.owner.move_retries import MoveRequest, retry_after_race
from settleq.owner.rewind_planner import REWOUND_TRAILER, RewindPlanner
from settleq.owner.running_move import RunningMove, TargetCommit, translate_git_errors
from settleq.owner.sync_planner import (
    ASSUMED_TRAILER,
    CONFLICTS_TRAILER,
    MergePlan,
    Synced,
    SyncOptions,
    SyncPlanner,
)
from settleq.protocol.commands import Rebase, Rewind, Undo
from settleq.protocol.errors import ArgumentError, RefusedError, UnavailableError, WorkspaceError
from settleq.protocol.replies import Current, Moved
from settleq.protocol.values import Head


def _wait_for_branch[**P, R: Moved | None](
    move: Callable[Concatenate[Mover, P], R],
) -> Callable[Concatenate[Mover, P], R]:
    """Make `move` wait until a running owner has published its head, so that Git sees it."""

    @wraps(move)
    def move_and_wait(self: Mover, /, *args: P.args, **kwargs: P.kwargs) -> R:
        moved = move(self, *args, **kwargs)
        if moved is not None:
            with suppress(UnavailableError):  # The move has been applied, so it must be returned.
                self._client.fetch_presence(self._workspace_id, revision=moved.head.revision)
        return moved

    return move_and_wait


class Mover:
    """The commands that move the head of `workspace`, whose Git repository is at `repository`.

    `actor` is the author of the commits that they create. `token` identifies the caller's own
    pause, and lets a move through while that pause holds the workspace. With an `operation` id, a
    retry adopts the first result, whatever has happened to the head or to a branch since. A move
    waits up to 2 s for a running owner to update the workspace's branch.

    A move raises `RefusedError` if the ledger refuses it, as `busy` or otherwise, `RejectedError`
    if `operation` is the id of another command, `ArgumentError` if an argument has the wrong type
    or `repository` is not the workspace's, `UnavailableError` if the disk is full or a partial
    clone cannot fetch, and `SetupError` if Git fails otherwise.
    """

    @validate_arguments
    def __init__(
        self, client: Client, repository: str | Path, workspace: str, *, actor: str = ""
    ) -> None:
        get_branch_name(workspace)  # The name becomes part of paths and refs, so validate it first.
        self._client = client
        self._repository = Repository(repository)
        self._workspace_id = workspace
        self._actor = actor

    @_wait_for_branch
    @retry_after_race
    @validate_arguments
    def rewind(
        self,
        revision: int,
        *,
        force: bool = False,
        keep_merged: bool = False,
        token: str | None = None,
        operation: str | None = None,
    ) -> Moved:
        """Add a revision that has the tree of `revision`.

        Raises `NoEffectError` (`unknown_revision`) unless `revision` is earlier than the head, and
        (`would_revert_merged`) if that tree lacks what a later sync or rebase has brought. `force`
        reverts that too. `keep_merged` reverts only the workspace's own changes, as a rebase, and
        raises `MergeConflictError` if they cannot be separated.
        """
        _validate_exclusive(force=force, keep_merged=keep_merged)
        request = self._create_request(operation, "rewind", revision, keep_merged)
        if adopted := self._find_applied_rewind(request, revision):
            return adopted
        with self._start_move() as move, move.acquire_lock(request) as current:
            head = current.head
            if not 0 < revision < head.revision:
                raise WorkspaceError(
                    "unknown_revision",
                    f"`revision` must be at least 1 and less than the head's revision"
                    f" {head.revision}, got {revision}.",
                )
            target, message = self._fetch_head(revision), f"Rewind to revision {revision}"
            planner = RewindPlanner(self._client, self._workspace_id, move.staging, head, target)
            if force or not (reverted_paths := planner.find_reverted_paths()):
                commit = move.create_restore_commit(request, head, target, message)
                return move.send(request, partial(Rewind, revision=revision), head, commit, token)
            if not keep_merged:
                raise _build_revert_error(revision, reverted_paths)
            # The ledger accepts as a rewind only the tree of the named revision.
            message += ", and keep what was merged since"
            tree_id, trailers = planner.revert_own_changes(), {REWOUND_TRAILER: str(revision)}
            commit = move.create_commit(request, tree_id, [head.commit], message, trailers)
            request.record_receipt(moves_head=True)
            return move.send(request, Rebase, head, commit, token)

    @_wait_for_branch
    @retry_after_race
    @validate_arguments
    def undo(self, *, token: str | None = None, operation: str | None = None) -> Moved:
        """Revert the last rewind.

        Raises `RefusedError` (`no_offer`) if there is none, or if an admission was granted, or a
        sync or a rebase has moved the head, since.
        """
        request = self._create_request(operation, "undo")
        if adopted := request.find_move("undo"):
            return adopted
        with self._start_move() as move, move.acquire_lock(request) as current:
            # It is sent even with no undo revision, so that the ledger refuses this id permanently.
            target = self._fetch_head(current.undo or current.head.revision)
            commit = move.create_restore_commit(request, current.head, target, "Undo the rewind")
            return move.send(request, Undo, current.head, commit, token)

    @_wait_for_branch
    @retry_after_race
    @validate_arguments
    def rebase(
        self,
        name: str,
        *,
        force: bool = False,
        token: str | None = None,
        operation: str | None = None,
    ) -> Moved | None:
        """Start a new epoch on the commit that Git resolves `name` to, or return None at the head.

        Raises `NoEffectError` (`would_drop_commits`) if that commit does not contain the accepted
        head, unless `force` is true or the workspace is still at its baseline.
        """
        request = self._create_request(operation, "rebase", name)
        if request.has_ended_without_move():
            return None
        if adopted := self._find_applied_rebase(request, name):
            return adopted
        with self._start_move() as move, move.acquire_lock(request) as current:
            head, commit_id = current.head, str(self._repository.resolve_commit(name).id)
            if commit_id == head.commit:
                request.record_no_move()
                return None
            drops_commits = head.revision > 1 and not history.is_ancestor(
                move.staging, head.commit, commit_id
            )
            if drops_commits and not force:
                raise WorkspaceError(
                    "would_drop_commits",
                    f"Commit {commit_id} does not contain the accepted head {head.commit}. Merge it"
                    " with `settleq sync`, or pass `force` to drop the accepted commits.",
                )
            request.record_receipt(moves_head=True)
            build_command = partial(Rebase, forced=drops_commits or None)
            return move.send(request, build_command, head, TargetCommit(commit_id), token)

    @_wait_for_branch
    @retry_after_race
    @validate_arguments
    def sync(
        self,
        name: str,
        *,
        squashed: int | None = None,
        not_squashed: bool = False,
        markers: bool = False,
        token: str | None = None,
        operation: str | None = None,
        timeout: float | None = None,
    ) -> Synced | None:
        """Merge the commit that Git resolves `name` to, and start a new epoch on the merge.

        Returns None if the head already contains that commit. A busy workspace is paused for the
        move, and `timeout` limits the wait for that pause. With `token`, the caller's is used.

        Raises `MergeConflictError` if the merge has conflicts, unless `markers` commits them.
        Raises `AmbiguousSquashError` if the result depends on a squash that no trailer shows. Then
        pass the last revision that was `squashed`, or `not_squashed`.
        """
        _validate_exclusive(squashed=squashed is not None, not_squashed=not_squashed)
        options = SyncOptions(name, squashed, not_squashed, markers)
        request = self._create_request(operation, "sync", *options)
        self._clean_up_killed_moves()
        if request.has_ended_without_move():
            return None
        moved = self._find_applied_rebase(request, name) or self._run_sync(
            request, options, token, timeout
        )
        if moved is None:
            return None
        return self._describe_sync(moved)

    def _run_sync(
        self,
        request: MoveRequest,
        options: SyncOptions,
        caller_token: str | None,
        timeout: float | None,
    ) -> Moved | None:
        """Merge before any pause, and again under the pause only if the head has moved."""
        with self._start_move() as move:
            theirs = str(self._repository.resolve_commit(options.name).id)
            planner = SyncPlanner(self._client, self._workspace_id, move.staging, theirs, options)
            plan_sync = cache(planner.plan_sync)

            def apply_plan(head: Head, token: str | None) -> Moved | None:
                match plan_sync(head):
                    case MergePlan(tree_id, trailers):
                        parent_ids, message = [head.commit, theirs], f"Merge {options.name}"
                        commit = move.create_commit(request, tree_id, parent_ids, message, trailers)
                    case head.commit:
                        request.record_no_move()
                        return None
                    case _:
                        commit = TargetCommit(theirs)
                request.record_receipt(moves_head=True)
                return move.send(request, Rebase, head, commit, token)

            head = self._fetch_validated_state().head
            if plan_sync(head) == head.commit:
                return apply_plan(head, None)
            if caller_token is not None:
                with move.acquire_lock(request, wait=True) as current:
                    return apply_plan(current.head, caller_token)
            # A refusal would consume the caller's id, so that risk is taken only where no owner
            # runs, which could end the pause of a killed sync.
            if not request.is_repeatable or not self._client.fetch_presence(self._workspace_id):
                with move.acquire_lock(request, wait=True) as current:
                    if (current.head, current.reserved_by, current.waiting) == (head, None, 0):
                        try:
                            return apply_plan(head, None)
                        except RefusedError:
                            if request.is_repeatable:
                                raise
                            request = self._create_request(None, "sync")
            with (
                move.hold_pause(timeout) as token,
                move.acquire_lock(request, wait=True) as current,
            ):
                return apply_plan(current.head, token)

    def _create_request(
        self, operation_id: str | None, method_name: str, *arguments: object
    ) -> MoveRequest:
        return MoveRequest(self._client, self._workspace_id, operation_id, method_name, *arguments)

    def _find_applied_rewind(self, request: MoveRequest, revision: int) -> Moved | None:
        """Return the move that an earlier attempt made, if it had `revision` or an equivalent."""
        adopted = request.find_move("rewind", "rebase")
        if adopted is None or (adopted.kind == "rebase" and request.has_receipt(moves_head=True)):
            return adopted
        is_earlier = adopted.kind == "rewind" and 0 < revision < adopted.head.revision
        if not is_earlier or self._fetch_head(revision).tree != adopted.head.tree:
            raise request.build_conflict_error()
        return adopted

    def _find_applied_rebase(self, request: MoveRequest, name: str) -> Moved | None:
        """Return the rebase that an earlier attempt made, if it had `name` or an equivalent."""
        adopted = request.find_move("rebase")
        if adopted is None or request.has_receipt(moves_head=True):
            return adopted
        if str(self._repository.resolve_commit(name).id) != adopted.head.commit:
            raise request.build_conflict_error()
        return adopted

    def _describe_sync(self, moved: Moved) -> Synced:
        """Add to `moved` what the trailers of its commit record."""
        message = self._repository.get_accepted_commit(moved.head.commit).message
        trailers = history.parse_trailers(message, self._workspace_id)
        return Synced(
            adopted=moved.adopted,
            kind=moved.kind,
            head=moved.head,
            conflicts=tuple(json.loads(trailers.get(CONFLICTS_TRAILER, "[]"))),
            assumed_squash=json.loads(trailers.get(ASSUMED_TRAILER, "null")),
        )

    def _fetch_head(self, revision: int) -> Head:
        return fetch_past_head(self._client, self._workspace_id, revision)

    def _fetch_validated_state(self) -> Current:
        return fetch_validated_state(self._client, self._repository, self._workspace_id)

    def _clean_up_killed_moves(self) -> None:
        self._fetch_validated_state()  # Write nothing, not even a lock, into the wrong repository.
        with translate_git_errors(self._repository):
            clean_up_killed_moves(self._client, self._repository, self._workspace_id)

    @contextmanager
    def _start_move(self) -> Iterator[RunningMove]:
        self._clean_up_killed_moves()
        with (
            translate_git_errors(self._repository),
            MoveDirectory(self._repository, self._workspace_id) as directory,
        ):
            yield RunningMove(
                self._client, self._repository, self._workspace_id, self._actor, directory
            )


def _validate_exclusive(**is_set: bool) -> None:
    """Raise `ArgumentError` if both of the two parameters in `is_set` were passed."""
    if all(is_set.values()):
        first, second = is_set
        raise ArgumentError(f"Pass `{first}` or `{second}`, not both.", parameter=second)


def _build_revert_error(revision: int, paths: list[str]) -> WorkspaceError:
    return WorkspaceError(
        "would_revert_merged",
        f"A sync or a rebase after revision {revision} has merged changes of {format_paths(paths)}."
        " Rewinding would revert them, also on their own branch at the next merge. Pass"
        " `keep_merged` to revert only the workspace's own changes, or `force` to revert both.",
    )
