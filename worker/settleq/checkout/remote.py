"""Fetching accepted commits and staging rules from a workspace's owner."""

import time
from collections.abc import Callable, Iterator
from itertools import chain
from uuid import uuid7

from settleq.checkout.progress import ProgressReporter
from settleq.checkout.repository import CheckoutRepository
from settleq.client.sync_client import Workspace
from settleq.git.fsync import fsync_paths
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import NoEffectError, UnavailableError, WorkspaceError
from settleq.protocol.reads import FetchPack, FetchRules, PackPiece, StagingRules
from settleq.protocol.values import Head

_FETCHED_REF = "refs/settleq/fetched"
_MAX_TRANSFER_ATTEMPTS = 5
_EMPTY_PIECE_DELAY_SECONDS = 0.1
_STALL_TIMEOUT_FACTOR = 20
"""How many times the client's timeout an owner may keep responding that it has nothing ready."""
_OBJECT_COUNT_FIELD = slice(8, 12)
_MIN_PACKED_OBJECT_COUNT = 100
"""Git's own default. Smaller packs are unpacked, because many packs slow every lookup."""


def fetch_rules(workspace: Workspace) -> StagingRules:
    return workspace.request_read(FetchRules(id=uuid7().hex), StagingRules, None)


def fetch_head(workspace: Workspace, revision: int | None = None) -> Head:
    """Return the head at `revision`, or the current one. Raises `WorkspaceError` if none is."""
    if (head := workspace.client.head(workspace.name, revision)) is None:
        raise WorkspaceError(
            "unknown_revision",
            f"`revision` {revision} is after the head of workspace {workspace.name}. Request a"
            " lower revision.",
        )
    return head


def fetch_commit(
    workspace: Workspace,
    repository: CheckoutRepository,
    head: Head,
    report_progress: ProgressReporter,
    *,
    has_tree: bool = False,
) -> None:
    """Store the commit of `head` in `repository` and, unless it `has_tree`, all of its files."""
    state = repository.state
    have = state.fetched
    if have is None or have.commit != head.commit:
        commit_only = has_tree or (have is not None and have.tree == head.tree)
        _receive_pack(workspace, repository, head, commit_only, report_progress)
        repository.mark_if_shallow(head.commit)
        repository.update_refs({_FETCHED_REF: head.commit})
    state.fetched = head
    if state.base and head != have:  # A new checkout saves its state later.
        repository.save_state()


def _receive_pack(
    workspace: Workspace,
    repository: CheckoutRepository,
    head: Head,
    commit_only: bool,
    report_progress: ProgressReporter,
) -> None:
    for _ in range(_MAX_TRANSFER_ATTEMPTS):
        try:
            with report_progress("Receiving bytes", None) as advance:
                pieces = _iter_pieces(workspace, head, repository.state.fetched, commit_only)
                _store_pack(repository, pieces, advance)
            return
        except NoEffectError as error:
            if error.code != "unknown_transfer":
                raise
    raise UnavailableError(
        f"The transfer of revision {head.revision} was interrupted {_MAX_TRANSFER_ATTEMPTS} times."
        " See the owner's log, and try again."
    )


def _store_pack(
    repository: CheckoutRepository, pieces: Iterator[PackPiece], advance: Callable[[int], None]
) -> None:
    first_piece = next(pieces)
    object_count = int.from_bytes(first_piece.data[_OBJECT_COUNT_FIELD])
    if first_piece.is_last and object_count < _MIN_PACKED_OBJECT_COUNT:
        repository.git.run("unpack-objects", input=first_piece.data)
        return
    # Here, a partial pack is deleted. Each thread would hold a delta and its base in memory.
    pack_file = repository.trees.allocate_path().with_suffix(".pack")
    arguments = ("index-pack", "--stdin", "--threads=1", pack_file)
    with repository.git.open_process(*arguments) as (stdin, stdout):
        for piece in chain([first_piece], pieces):
            stdin.write(piece.data)
            advance(len(piece.data))
        stdin.close()
        checksum = stdout.read().decode().partition("\t")[2].strip()
    pack_directory = repository.git_directory / "objects" / "pack"
    for suffix in (".pack", ".idx"):  # Git uses a pack once it has an index.
        pack_file.with_suffix(suffix).replace(pack_directory / f"pack-{checksum}{suffix}")
    fsync_paths([pack_directory])


def _iter_pieces(
    workspace: Workspace, head: Head, have: Head | None, commit_only: bool
) -> Iterator[PackPiece]:
    """Yield the pack of `head`. Each piece is requested when the last has been consumed."""
    transfer_id, offset = uuid7().hex, 0
    stall_deadline = Deadline(workspace.client.timeout * _STALL_TIMEOUT_FACTOR)
    while not stall_deadline.is_expired:
        request = FetchPack(
            id=uuid7().hex,
            revision=head.revision,
            transfer=transfer_id,
            offset=offset,
            have=have,
            commit_only=commit_only,
        )
        piece = workspace.request_read(request, PackPiece, None)
        if piece.data:
            yield piece
            offset += len(piece.data)
            stall_deadline.reset()
        elif not piece.is_last:
            time.sleep(_EMPTY_PIECE_DELAY_SECONDS)
        if piece.is_last:
            return
    raise UnavailableError(
        f"The owner sent no data for {stall_deadline.timeout:g} s. See its log, and try again."
    )
