"""The rules for episode transitions.

A refused transition is recorded too, so that its duplicate cannot apply later. Nothing is recorded
after an episode closes, because from then on the reply cannot change.
"""

from contextlib import suppress

from msgspec.structs import replace

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.episode_state import find_next_state, get_freshness
from settleq.core.rules.replies import build_refused_reply
from settleq.core.rules.validation import validate_same_body
from settleq.core.subjects import build_edits_stream, get_command_subject
from settleq.protocol import replies
from settleq.protocol.commands import Transition
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.episodes import STALE_AFTER_SECONDS, Episode, EpisodeId, EpisodeState, Labels
from settleq.protocol.errors import CorruptError, RefusalCode, RejectedError
from settleq.protocol.replies import Reply
from settleq.protocol.values import TimestampMicros, to_datetime


def apply_transition(
    workspace: WorkspaceAggregate,
    command: Transition,
    request: ValidatedCommand,
    now: TimestampMicros,
) -> Reply:
    """Apply `command.action` to its episode in `workspace`, and return the reply.

    Closing an episode refuses its waiting operations. Raises `RejectedError` with `conflict` or
    `unknown_episode`.
    """
    recorded_event = workspace.find_event(get_command_subject(command), facts.Transitioned)
    if recorded_event is not None:
        validate_same_body(
            recorded_event.digest, request, parameter="id", value=command.id, recorded_action="used"
        )
        return _build_transition_reply(workspace, recorded_event, adopted=True)
    workspace.validate_projections()
    if command.action == "open":
        episode = workspace.find_episode(command.episode)
    else:
        episode = require_episode(workspace, command.episode)
    if episode is not None and episode.state == "closed":
        return replies.AlreadyClosed(adopted=False, episode=episode)

    next_state = find_next_state(episode.state if episode else None, command.action)
    refusal: RefusalCode | None = None
    episode_after = None
    if next_state is None:
        refusal = "bad_transition"
    elif episode is not None and _has_recent_activity(workspace, episode, command, now):
        refusal = "still_alive"
    else:
        episode_after = _build_episode_after(workspace, episode, next_state, command, now)
    event = facts.Transitioned(
        command.episode, command.id, request.digest, command.action, episode_after, refusal
    )
    workspace.record_event(event, now)
    if episode_after is not None and episode_after.state == "closed":
        _refuse_waiters(workspace, command.episode, now)
    return _build_transition_reply(workspace, event, adopted=False)


def require_episode(workspace: WorkspaceAggregate, episode_id: EpisodeId) -> Episode:
    """Return `episode_id` from `workspace`, or raise `RejectedError` with `unknown_episode`."""
    episode = workspace.find_episode(episode_id)
    if episode is None:
        raise RejectedError(
            "unknown_episode",
            f"`episode` {episode_id} has not been opened. Check its id, or open it first.",
        )
    return episode


def _has_recent_activity(
    workspace: WorkspaceAggregate, episode: Episode, command: Transition, now: TimestampMicros
) -> bool:
    """Return whether `command` applies only to a stale episode, and `episode` is not stale."""
    stale_after_seconds = command.older_than
    if stale_after_seconds is None and command.action == "recover":
        stale_after_seconds = STALE_AFTER_SECONDS
    if stale_after_seconds is None:
        return False
    last_edit = workspace.find_latest_fact(build_edits_stream(episode.id))
    last_edit_time = last_edit.recorded_at if last_edit else None
    return get_freshness(episode, last_edit_time, now, stale_after_seconds) != "stale"


def _build_episode_after(
    workspace: WorkspaceAggregate,
    episode: Episode | None,
    next_state: EpisodeState,
    command: Transition,
    now: TimestampMicros,
) -> Episode:
    transition_time, head = to_datetime(now), workspace.state.head
    if episode is None:
        return Episode(
            id=command.episode,
            state=next_state,
            labels=command.labels or Labels(),
            opened_at=transition_time,
            seen_at=transition_time,
            checkpoints=0,
            head=head,
        )
    episode = replace(episode, state=next_state, labels=command.labels or episode.labels)
    if command.action == "checkpoint":
        episode = replace(episode, checkpoints=episode.checkpoints + 1, head=head)
    if next_state == "closed":
        return replace(episode, closed_at=transition_time, closed_by=command.action)
    return replace(episode, seen_at=transition_time) if next_state == "open" else episode


def _refuse_waiters(
    workspace: WorkspaceAggregate, episode_id: EpisodeId, now: TimestampMicros
) -> None:
    # A waiter that a corrupt wait queue omits here is refused when it reaches the front.
    with suppress(CorruptError):
        for operation_id in workspace.list_waiters(episode_id):
            workspace.record_event(facts.Refused(operation_id, "episode_closed"), now)


def _build_transition_reply(
    workspace: WorkspaceAggregate, event: facts.Transitioned, *, adopted: bool
) -> Reply:
    if event.refusal:
        return build_refused_reply(event.refusal, adopted)
    episode = require_episode(workspace, event.episode)
    if episode.state == "closed" and episode != event.episode_after:
        return replies.AlreadyClosed(adopted=adopted, episode=episode)
    return replies.EpisodeNow(adopted=adopted, episode=episode)
