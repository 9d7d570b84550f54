"""The state machine of an operation: an admission, a pause or a move.

    unknown ─▶ waiting ─▶ admitted ─▶ settled
       │          ├─────▶ paused ───▶ unpaused
       ├──────────┴─────▶ refused
       └────────────────▶ moved

Each arrow is one fact, so an operation's state is the reduction of its facts. Every admission and
pause passes through `waiting`, if only within one transaction, so there is one way to be granted
the reservation. A move never waits. `admitted` and `paused` hold the reservation, and the states
with no outgoing arrow are final.

Only a signed settlement leaves `admitted`. The owner may already have applied the change, so no
deadline ends that state, and a cancellation only sets a flag for the owner to read.

`TRANSITIONS` is the whole machine. The rules never record an event that it does not allow, so a
stored fact that contradicts it is corruption.
"""

from typing import Final, Self, assert_never

from msgspec import Struct
from msgspec.structs import replace

from settleq.core import facts
from settleq.core.facts import Artifact, Fact, OperationEvent
from settleq.protocol.commands import Successor
from settleq.protocol.errors import CorruptError
from settleq.protocol.replies import OperationStatus
from settleq.protocol.text import quote_truncated
from settleq.protocol.uploads import Upload
from settleq.protocol.values import (
    Digest,
    FactId,
    Head,
    OperationId,
    ProfileId,
    TimestampMicros,
    parse_timestamp,
)

type _TransitionKey = tuple[OperationStatus, type[OperationEvent]]

TRANSITIONS: Final[frozendict[_TransitionKey, OperationStatus]] = frozendict(
    {
        ("unknown", facts.Requested): "waiting",
        ("unknown", facts.Refused): "refused",
        ("waiting", facts.Admitted): "admitted",
        ("waiting", facts.Refused): "refused",
        ("admitted", facts.CancelRequested): "admitted",
        ("admitted", facts.Settled): "settled",
        ("unknown", facts.PauseRequested): "waiting",
        ("waiting", facts.Paused): "paused",
        ("paused", facts.Unpaused): "unpaused",
        ("unknown", facts.Moved): "moved",
    }
)
"""The next status, by current status and event type."""


class Grant(Struct, frozen=True, gc=False):
    """The values that were fixed when an operation was granted the reservation (T1)."""

    dispatch: FactId
    """The id of the granting fact, which is the operation's fencing token."""
    base: Head
    profile: ProfileId
    """Empty for a pause."""
    granted_at: TimestampMicros
    """The time of the granting fact."""
    position: int
    """The position of the granting fact."""


class OperationState(Struct, frozen=True, gc=False):
    """The reduction of one operation's facts."""

    status: OperationStatus = "unknown"
    digest: Digest | None = None
    """The digest of the command that started the operation. `None` if a `cancel` came first."""
    request: facts.Requested | None = None
    """The request event, if the operation is an admission."""
    pause_request: facts.PauseRequested | None = None
    """The request event, if the operation is a pause."""
    grant: Grant | None = None
    cancel_requested: bool = False
    end_event: facts.Settled | facts.Refused | facts.Unpaused | facts.Moved | None = None
    """The event that led to a final status."""
    successor: Head | None = None
    """The head that the operation created, if any."""

    @property
    def deadline(self) -> TimestampMicros | None:
        """The time after which the operation may not be granted the reservation."""
        request = self.request or self.pause_request
        deadline_text = request and request.deadline
        return parse_timestamp(deadline_text) if deadline_text else None

    @property
    def upload(self) -> Upload | None:
        """The upload that the operation's admission names, if any."""
        return self.request.input.upload if self.request else None

    @property
    def is_cancelled(self) -> bool:
        """Whether a `cancel` command has been recorded for the operation."""
        is_refused = (
            isinstance(self.end_event, facts.Refused) and self.end_event.code == "cancelled"
        )
        return is_refused or self.cancel_requested

    def is_expired(self, now: TimestampMicros) -> bool:
        """Return whether the operation is waiting and its deadline is earlier than `now`."""
        deadline = self.deadline if self.status == "waiting" else None
        return deadline is not None and deadline < now

    def get_next_status(self, event: OperationEvent) -> OperationStatus:
        """Return the status after `event`, or raise `CorruptError` if `event` is not allowed."""
        try:
            return TRANSITIONS[self.status, type(event)]
        except KeyError:
            raise CorruptError(
                f"operation {event.operation} has a fact of stage `{event.stage}` while it is"
                f" {self.status}"
            ) from None

    def apply_fact(self, fact: Fact) -> Self:
        """Return the state after `fact`. An erasure, which shares the subject, changes nothing.

        Raises `CorruptError` if the current status does not allow `fact`.
        """
        event = fact.event
        if not isinstance(event, facts.AnyOperationEvent):
            return self
        status = self.get_next_status(event)
        match event:
            case facts.Requested():
                return replace(self, status=status, digest=event.digest, request=event)
            case facts.PauseRequested():
                return replace(self, status=status, digest=event.digest, pause_request=event)
            case facts.Admitted() | facts.Paused():
                profile = event.profile if isinstance(event, facts.Admitted) else ProfileId("")
                grant = Grant(fact.id, fact.state.head, profile, fact.recorded_at, fact.position)
                return replace(self, status=status, grant=grant)
            case facts.Moved():
                head = fact.state.head
                return replace(
                    self, status=status, digest=event.digest, end_event=event, successor=head
                )
            case facts.Unpaused():
                return replace(self, status=status, end_event=event)
            case facts.Settled():
                successor = fact.state.head if isinstance(event.outcome, Successor) else None
                return replace(self, status=status, end_event=event, successor=successor)
            case facts.Refused():
                return replace(
                    self, status=status, digest=self.digest or event.digest, end_event=event
                )
            case facts.CancelRequested():
                return replace(self, cancel_requested=True)
        assert_never(event)

    def list_artifacts(self) -> list[Artifact]:
        """Return the operation's input, preview and result artifacts, as far as it has them."""
        artifacts = [self.request.input.body, self.request.input.preview] if self.request else []
        return (
            [*artifacts, self.end_event.result]
            if isinstance(self.end_event, facts.Settled)
            else artifacts
        )

    def find_settlement_mismatch(self, settlement: facts.Settled) -> str | None:
        """Describe the first field of `settlement` that contradicts the grant, if there is one."""
        request, grant, outcome = self.request, self.grant, settlement.outcome
        if request is None or grant is None or settlement.dispatch != grant.dispatch:
            return format_dispatch_mismatch(settlement.dispatch, settlement.operation)
        if not isinstance(outcome, Successor):
            return None
        base, paths = grant.base, request.input.paths
        if outcome.parent != base.commit:
            return f"`outcome.parent` is {outcome.parent}, expected the base commit {base.commit}"
        if outcome.paths != paths:
            return f"`outcome.paths` must be the {len(paths)} admitted path(s), in the same order"
        if outcome.profile != grant.profile:
            return f"`outcome.profile` is {outcome.profile}, expected {grant.profile}"
        if outcome.commit == base.commit:
            return f"`outcome.commit` is the base commit {base.commit}, expected a new commit"
        if outcome.tree == base.tree:
            return f"`outcome.tree` is the base tree {base.tree}, expected a changed tree"
        return None


UNKNOWN_OPERATION: Final = OperationState()
"""The state of an operation that has no facts."""


def format_dispatch_mismatch(dispatch: FactId | None, operation_id: OperationId) -> str:
    """Describe a command's `dispatch` that is not the one granted to `operation_id`."""
    return (
        f"`dispatch` is {quote_truncated(dispatch or '', 80)}, which was not granted to operation"
        f" {operation_id}"
    )
