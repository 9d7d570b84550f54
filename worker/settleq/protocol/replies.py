"""Replies and wake-ups.

Readers ignore unknown fields, so a later version can add some. Class names and docstrings are
published in `schemas/`, so run `schemas/generate.py` after changing one.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec

from settleq.protocol.commands import MoveKind, OutcomeKind, Reference, Successor
from settleq.protocol.episodes import Episode
from settleq.protocol.errors import RefusalCode, RejectionCode
from settleq.protocol.values import (
    CommitId,
    FactId,
    Head,
    OperationId,
    OwnerId,
    ProfileId,
    RepositoryId,
    TreeId,
    WorkspaceId,
)

OperationStatus = Literal[
    "unknown", "waiting", "admitted", "settled", "refused", "paused", "unpaused", "moved"
]


class _Reply(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False, tag_field="status"
):
    adopted: bool
    """Whether an earlier delivery had already recorded the command."""


class Opened(_Reply, frozen=True, kw_only=True, tag="opened"):
    """The workspace is open. `head` is its baseline, which may not be the current head."""

    head: Head


class Current(_Reply, frozen=True, kw_only=True, tag="current"):
    """The current state of the workspace."""

    head: Head
    owner: OwnerId
    repository: RepositoryId
    reserved_by: OperationId | None
    waiting: int
    """The length of the wait queue."""
    paused: bool = False
    undo: int | None = None
    """The revision that `undo` would restore, or None if there is nothing to undo."""


class Past(_Reply, frozen=True, kw_only=True, tag="past"):
    """The workspace's head at the requested revision."""

    head: Head


class Stored(_Reply, frozen=True, kw_only=True, tag="stored"):
    """The input is stored. An admission passes `stored` to use it."""

    stored: Reference


class Uploaded(_Reply, frozen=True, kw_only=True, tag="uploaded"):
    """The chunk is stored. It expires unless the admission of its operation names it."""


class Chunk(_Reply, frozen=True, kw_only=True, tag="chunk"):
    """The requested chunk. The reader must check `data` against its digest."""

    data: bytes


class Unknown(_Reply, frozen=True, kw_only=True, tag="unknown"):
    """The operation was never recorded, or the revision does not exist yet."""


class _RecordedReply(_Reply, frozen=True, kw_only=True):
    """The evidence fields that every reply about a recorded operation has."""

    input: Any = None
    """The recorded `admit`, if a `get` requested it."""
    erased: tuple[str, ...] = ()
    """The parts of the evidence that were erased."""
    unavailable: tuple[str, ...] = ()
    """The parts of the evidence that cannot be loaded, for the reason in `why_unavailable`."""
    why_unavailable: str | None = None


class Waiting(_RecordedReply, frozen=True, kw_only=True, tag="waiting"):
    """The operation is in the wait queue."""


class Admitted(_RecordedReply, frozen=True, kw_only=True, tag="admitted"):
    """The operation holds the reservation."""

    dispatch: FactId
    base: Head
    paths: tuple[str, ...]
    profile: ProfileId
    admitted_at: datetime
    cancel_requested: bool
    deadline_passed: bool = False
    """Whether the admission's deadline is in the past, by the database's clock."""

    def successor(self, commit: str, tree: str) -> Successor:
        """Build the outcome that advances the head from `base` to `commit`, which has `tree`."""
        return Successor(self.base.commit, CommitId(commit), TreeId(tree), self.paths, self.profile)


class Settled(_RecordedReply, frozen=True, kw_only=True, tag="settled"):
    """The operation has ended. `committed_successor` is the head that it created, if any.

    That head may not be the current one.
    """

    dispatch: FactId
    base: Head
    paths: tuple[str, ...]
    profile: ProfileId
    kind: OutcomeKind
    result: Any
    committed_successor: Head | None


class Paused(_RecordedReply, frozen=True, kw_only=True, tag="paused"):
    """The pause holds the workspace. `base` is the head at the time of its grant."""

    dispatch: FactId
    base: Head
    actor: str | None = None


class Unpaused(_RecordedReply, frozen=True, kw_only=True, tag="unpaused"):
    """The pause has ended."""


class Moved(_RecordedReply, frozen=True, kw_only=True, tag="moved"):
    """A rewind, an undo or a rebase created `head`, which may not be the current head."""

    kind: MoveKind
    head: Head


class EpisodeNow(_Reply, frozen=True, kw_only=True, tag="episode"):
    """The current state of the episode."""

    episode: Episode


class AcceptedEdit(msgspec.Struct, frozen=True, gc=False):
    """An operation that moved the head, and the paths that it was admitted to change."""

    operation: OperationId
    paths: tuple[str, ...]


class EpisodeEdits(_Reply, frozen=True, kw_only=True, tag="edits"):
    """A page of the episode's accepted edits, oldest first. The next page is after `cursor`."""

    edits: tuple[AcceptedEdit, ...]
    cursor: int
    more: bool
    pending: tuple[OperationId, ...]
    """The episode's operations that are waiting or admitted."""


class AlreadyClosed(_Reply, frozen=True, kw_only=True, tag="already_closed"):
    """Another command closed the episode. `episode` is its final state."""

    episode: Episode


class Refused(_RecordedReply, frozen=True, kw_only=True, tag="refused"):
    """The refusal is recorded, and is final for this operation id. Retry with a new id."""

    code: RefusalCode
    message: str


class Rejected(_Reply, frozen=True, kw_only=True, tag="rejected"):
    """The delivery recorded no fact, so its id is still unused. Retry with the same id."""

    code: RejectionCode
    message: str
    dead_letter: str | None


OperationReply = Waiting | Admitted | Settled | Refused | Paused | Unpaused | Moved
"""The current state of a recorded operation."""
Reply = (
    Opened
    | Current
    | Past
    | Stored
    | Uploaded
    | Chunk
    | Unknown
    | OperationReply
    | EpisodeNow
    | EpisodeEdits
    | AlreadyClosed
    | Rejected
)


class WakeUp(msgspec.Struct, frozen=True, gc=False):
    """A notification that an operation has changed. It can be lost, so it is not a reply."""

    operation: OperationId
    status: OperationStatus


class DeliveryResult(msgspec.Struct, frozen=True, gc=False):
    """The reply and the wake-ups that a worker sends through Redis for one delivery."""

    reply: Reply
    workspace: WorkspaceId | None = None
    wake_ups: Sequence[WakeUp] = ()
    subject: str | None = None
    """The subject that `reply` describes."""
    is_upload: bool = False
    """Whether the command is an `upload`, whose chunk Redis must not retain."""


def get_reply_status(reply: Reply) -> str:
    """Return the wire `status` of `reply`."""
    return str(reply.__struct_config__.tag)
