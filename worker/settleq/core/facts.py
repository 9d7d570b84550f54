"""Facts: the stored events of a workspace.

A fact is stored as JSON, and its id is the SHA-256 of those bytes. The bytes include the previous
fact's id, so each id covers the whole hash chain back to the store's random id.

The structs' tags, field order and encoded field names are the stored format, and must not change.
To rename an attribute, keep its encoded name with `field(name=...)`.
"""

from typing import ClassVar, Literal, override

import msgspec
from msgspec import field
from msgspec.structs import replace

from settleq.core.subjects import (
    OPENING_SUBJECT,
    build_edits_stream,
    build_episode_stream,
    build_stored_subject,
    build_transition_subject,
    get_artifact_subject,
)
from settleq.protocol import commands
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import MoveKind, Outcome, Recovery
from settleq.protocol.episodes import Episode, EpisodeAction, EpisodeId
from settleq.protocol.errors import CorruptError, RefusalCode
from settleq.protocol.uploads import Upload
from settleq.protocol.values import (
    CommitId,
    Digest,
    FactId,
    Head,
    OperationId,
    OwnerId,
    ProfileId,
    RepositoryId,
    StrictStruct,
    TimestampMicros,
    TreeId,
    WorkspaceId,
)

THIS_FACT = FactId("this")
"""The placeholder for a fact's own id inside its body, since no digest can contain itself."""


class Artifact(StrictStruct, frozen=True):
    """A reference to content that is stored outside the facts, so that it can be erased."""

    id: str
    """The subject, a `/`, and one of `input`, `preview` and `result`."""
    digest: Digest
    size: int
    """The content's length in bytes."""

    @property
    def subject(self) -> str:
        return get_artifact_subject(self.id)


class InputArtifacts(StrictStruct, frozen=True):
    """The input of an admission: its tool, its paths, and the two artifacts with its content."""

    tool: str
    paths: tuple[str, ...]
    body: Artifact = field(name="whole")
    """The canonical body of the `admit` or `store` command."""
    preview: Artifact
    """The redacted one-line summary of `body`."""
    upload: Upload | None = None
    """The chunks that `body` names, which belong to the same operation."""


class _Event(StrictStruct, frozen=True, tag_field="type"):
    """The base of all events.

    Where an event has a `digest`, it is that of the command's canonical body, and it distinguishes
    a retry from a conflict. A `key_fingerprint` identifies the owner key that signed the command.
    """

    stage: ClassVar[str]
    """The life-cycle stage. A unique index enforces at most one fact per subject and stage."""

    @property
    def subject(self) -> str:
        """The subject under which the fact is indexed."""
        return OPENING_SUBJECT

    @property
    def stream(self) -> str | None:
        """The stream under which the fact is also indexed, if any."""
        return None


class Opened(_Event, frozen=True, tag="opened"):
    """The first event of a workspace, which sets its owner and its baseline commit."""

    stage = "open"
    digest: Digest
    owner: OwnerId
    repository: RepositoryId
    commit: CommitId
    tree: TreeId
    key_fingerprint: str = field(name="key")


class Stored(_Event, frozen=True, tag="stored"):
    """The storage of an input that later admissions can reference by `id`."""

    stage = "store"
    id: str = field(name="stored")
    input: InputArtifacts

    @property
    @override
    def subject(self) -> str:
        return build_stored_subject(self.id)


class Erased(_Event, frozen=True, tag="erased"):
    """The deliberate deletion of the bodies of one subject's artifacts."""

    stage = "erase"
    erased_subject: str = field(name="of")
    """The subject whose artifacts were erased."""
    actor: str

    @property
    @override
    def subject(self) -> str:
        return self.erased_subject


class Transitioned(_Event, frozen=True, tag="episode"):
    """An episode transition, with exactly one of `episode_after` and `refusal`."""

    stage = "episode"
    episode: EpisodeId
    id: str = field(name="transition")
    digest: Digest
    action: EpisodeAction
    episode_after: Episode | None = field(default=None, name="after")
    refusal: RefusalCode | None = None

    @property
    @override
    def subject(self) -> str:
        return build_transition_subject(self.episode, self.id)

    @property
    @override
    def stream(self) -> str | None:
        return build_episode_stream(self.episode) if self.episode_after else None


class OperationEvent(_Event, frozen=True):
    """The base of the events that drive an operation's state machine."""

    operation: OperationId

    @property
    @override
    def subject(self) -> str:
        return self.operation


class Requested(OperationEvent, frozen=True, tag="requested"):
    """An admission's entry into the wait queue."""

    stage = "request"
    digest: Digest
    input: InputArtifacts
    base: Head | None = None
    deadline: str | None = None
    max_result_bytes: int | None = None
    episode: EpisodeId | None = None
    profile: ProfileId | None = None
    """The profile that the admission named, unless it is the default one of its tool."""


class PauseRequested(OperationEvent, frozen=True, tag="pause_requested"):
    """A pause's entry into the wait queue."""

    stage = "request"
    digest: Digest
    token_digest: Digest = field(name="lock")
    """The SHA-256 of the secret token that ends the pause."""
    deadline: str | None = None
    actor: str | None = None


class Paused(OperationEvent, frozen=True, tag="paused"):
    """The grant of the reservation to a pause."""

    stage = "grant"


class Unpaused(OperationEvent, frozen=True, tag="unpaused"):
    """The release of a pause's reservation."""

    stage = "end"
    key_fingerprint: str | None = field(default=None, name="key")
    """`None` if the command carried the pause's token instead of a proof."""


class Moved(OperationEvent, frozen=True, tag="moved"):
    """A rewind, an undo or a rebase of the head to `commit`."""

    stage = "end"
    digest: Digest
    kind: MoveKind
    commit: CommitId
    tree: TreeId
    key_fingerprint: str = field(name="key")
    revision: int | None = None
    """The revision whose tree a rewind or an undo restores."""
    forced: bool = False
    """Whether a rebase drops commits."""


class Admitted(OperationEvent, frozen=True, tag="admitted"):
    """The grant of the reservation to an admission (T1).

    The fact's id is the dispatch, and the head in its state is the base.
    """

    stage = "grant"
    profile: ProfileId


class CancelRequested(OperationEvent, frozen=True, tag="cancel_requested"):
    """A request to cancel an admitted operation, which keeps the reservation until it settles."""

    stage = "cancel"


class Refused(OperationEvent, frozen=True, tag="refused"):
    """The final refusal of an operation that was never granted the reservation."""

    stage = "end"
    code: RefusalCode
    digest: Digest | None = None
    """Set only for a move, which has no request event to hold its digest."""


class Settled(OperationEvent, frozen=True, tag="settled"):
    """The settlement of an admitted operation (T2), which releases the reservation."""

    stage = "end"
    digest: Digest
    dispatch: FactId
    outcome: Outcome
    result: Artifact
    key_fingerprint: str = field(name="key")
    recovery: Recovery | None = None
    episode: EpisodeId | None = None

    @property
    @override
    def stream(self) -> str | None:
        is_edit = isinstance(self.outcome, commands.Successor)
        return build_edits_stream(self.episode) if self.episode and is_edit else None


# These are not `type` aliases, because callers pass them to `isinstance` and `get_args`.
AnyOperationEvent = (
    Requested
    | Admitted
    | CancelRequested
    | Refused
    | Settled
    | PauseRequested
    | Paused
    | Unpaused
    | Moved
)
Event = Opened | Stored | Erased | Transitioned | AnyOperationEvent


class WorkspaceState(StrictStruct, frozen=True):
    """The state of a workspace after a fact. The latest is enough to validate the projections."""

    owner: OwnerId
    repository: RepositoryId
    head: Head
    holder: OperationId | None = None
    """The operation that holds the reservation."""
    first_waiter_id: OperationId | None = field(default=None, name="first")
    """The operation at the front of the wait queue."""
    last_waiter_id: OperationId | None = field(default=None, name="last")
    """The operation at the back of the wait queue."""
    waiter_count: int = field(default=0, name="waiting")
    """The length of the wait queue."""
    paused: bool = False
    """Whether `holder` is a pause."""
    undo_revision: int | None = field(default=None, name="undo")
    """The head's revision before the last rewind. The next admission or move clears it."""


class Fact(StrictStruct, frozen=True):
    """An event, its link in the workspace's hash chain, and the resulting state."""

    format: Literal[1]
    workspace: WorkspaceId
    position: int
    """The sequence number in the workspace, which starts at 1 and has no gaps."""
    previous_id: FactId = field(name="previous")
    """The id of the preceding fact, or the store's id at position 1."""
    recorded_at: TimestampMicros = field(name="at")
    """The database's time when the event was decided."""
    event: Event
    state: WorkspaceState
    id: FactId = THIS_FACT
    """The SHA-256 of the stored bytes. It has its default while they are encoded."""


_encode_json = msgspec.json.Encoder().encode
_decode_json = msgspec.json.Decoder(Fact).decode


def encode_fact(fact: Fact) -> tuple[Fact, bytes]:
    """Encode the new `fact`, and return a copy that has its id, with the bytes to store."""
    body = _encode_json(fact)
    return _assign_id(fact, FactId(compute_digest(body))), body


def decode_fact(fact_id: FactId, body: bytes) -> Fact:
    """Decode the stored `body` of the fact `fact_id`.

    Raises `CorruptError` if the SHA-256 of `body` is not `fact_id`, or `body` is not a valid fact.
    """
    try:
        if FactId(compute_digest(body)) == fact_id:
            return _assign_id(_decode_json(body), fact_id)
    except ValueError, TypeError:
        raise CorruptError("a fact's body cannot be decoded") from None
    raise CorruptError("the digest of a fact's body does not match its id")


def get_episode(fact: Fact | None) -> Episode | None:
    """Return the episode after `fact`, or `None` unless `fact` is an accepted transition."""
    return fact.event.episode_after if fact and isinstance(fact.event, Transitioned) else None


def resolve_head_event(state: WorkspaceState, fact_id: FactId) -> WorkspaceState:
    """Return `state` with `fact_id` substituted for a `head.event` of `THIS_FACT`."""
    if state.head.event != THIS_FACT:
        return state
    return replace(state, head=replace(state.head, event=fact_id))


def _assign_id(fact: Fact, fact_id: FactId) -> Fact:
    return replace(fact, id=fact_id, state=resolve_head_event(fact.state, fact_id))
