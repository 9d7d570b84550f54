"""Listing episodes, finding one by its session, changing its state, and recovering stale ones."""

from collections.abc import Iterator
from math import ceil

from msgspec import Struct

from settleq.client.sync_client import Client
from settleq.protocol.episodes import (
    STALE_AFTER_SECONDS,
    Episode,
    EpisodeAction,
    EpisodeId,
    Labels,
    ProviderSession,
)
from settleq.protocol.errors import ArgumentError, RefusedError
from settleq.protocol.replies import AlreadyClosed, EpisodeNow, Refused
from settleq.protocol.values import WorkspaceId
from settleq.settings import Settings

# Agent hooks run a transition on every turn, and one that has an episode id needs no SQL.
lazy from settleq.admin.database import open_database
lazy from settleq.core.episode_state import TRANSITIONS, find_next_state
lazy from settleq.ledger.backends.base import Database
lazy from settleq.ledger.views import episodes as episode_views
lazy from settleq.ledger.views.episodes import EpisodeSummary

__all__ = [
    "EpisodeSummary",
    "TransitionResult",
    "iter_episodes",
    "recover_stale_episodes",
    "resolve_session",
    "transition_episode",
]

_NO_LABELS = Labels()


class TransitionResult(Struct, frozen=True):
    """The outcome of a transition that the ledger did not refuse."""

    reply: EpisodeNow | AlreadyClosed
    was_already_closed: bool
    """Whether an earlier command closed the episode, so that this one changed nothing."""


def iter_episodes(
    database: Database,
    workspace_id: WorkspaceId,
    *,
    session: ProviderSession | None = None,
    stale_after: float = STALE_AFTER_SECONDS,
) -> Iterator[EpisodeSummary]:
    """Yield the episodes of `workspace_id`, ordered by id, optionally only those of `session`.

    An episode is stale after `stale_after` seconds without activity, rounded up as the protocol
    requires. Raises `RejectedError` if the workspace is unknown.
    """
    for summary in episode_views.iter_episodes(database, workspace_id, ceil(stale_after)):
        if session in (None, summary.episode.labels.session):
            yield summary


def resolve_session(
    database: Database,
    workspace_id: WorkspaceId,
    session: ProviderSession,
    transition_id: str | None = None,
) -> Episode:
    """Return the active episode of `session` or, if all are closed, the one opened last.

    If `session` has already used `transition_id`, return the episode that recorded it instead, so
    that a retry adopts.

    Raises `ArgumentError` if the session has no episode in `workspace_id`, or several active ones.
    """
    episodes_by_id = {
        summary.episode.id: summary.episode for summary in iter_episodes(database, workspace_id)
    }
    # This read comes second, so that it sees any earlier attempt that affected the listing.
    if transition_id and (
        recorded_id := episode_views.find_transitioned_episode_id(
            database, workspace_id, episodes_by_id, session, transition_id
        )
    ):
        return episodes_by_id[recorded_id]
    episodes = [episode for episode in episodes_by_id.values() if episode.labels.session == session]
    active_episodes = [episode for episode in episodes if episode.state != "closed"]
    if not episodes or len(active_episodes) > 1:
        raise ArgumentError(
            f"`session` matches {len(active_episodes)} active episodes, expected 1. List them with"
            " `settleq episodes`.",
            parameter="session",
        )
    return max(active_episodes or episodes, key=lambda episode: episode.opened_at)


def transition_episode(
    settings: Settings,
    client: Client,
    workspace_id: WorkspaceId,
    episode_id: EpisodeId | None,
    action: EpisodeAction,
    *,
    labels: Labels = _NO_LABELS,
    older_than: float | None = None,
    transition_id: str | None = None,
) -> TransitionResult:
    """Apply `action` to `episode_id` through `client`, and set the given `labels`.

    Without `episode_id`, `labels.session` identifies the episode in the database of `settings`.
    With `older_than`, the action applies only after that many seconds without activity. A retry
    with the same `transition_id` adopts, even if the session has another episode by then.

    Raises `ArgumentError` if no single episode is identified, and `RefusedError` if the episode's
    state or activity does not allow the action.
    """
    has_new_labels = bool(
        labels.task or labels.worker or (labels.session and episode_id is not None)
    )
    if episode_id is None:
        if labels.session is None or action == "open":
            raise ArgumentError(
                "`episode_id` is required. Once the episode is open, `provider` and `session` can"
                " identify it instead.",
                parameter="episode_id",
            )
        with open_database(settings) as database:
            episode_id = resolve_session(database, workspace_id, labels.session, transition_id).id
    reply = client.transition(
        workspace_id,
        episode_id,
        action,
        labels=labels if has_new_labels else None,
        older_than=None if older_than is None else ceil(older_than),
        id=transition_id,
    )
    if isinstance(reply, Refused):
        message = reply.message
        if reply.code == "bad_transition" and not reply.adopted:
            episode = client.episode(workspace_id, episode_id)
            if episode is not None and episode.state != "closed":
                message = _format_transition_error(episode, action)
        raise RefusedError(reply.code, message)
    was_already_closed = isinstance(reply, AlreadyClosed) or (
        reply.adopted and reply.episode.closed_at is not None
    )
    return TransitionResult(reply, was_already_closed)


def recover_stale_episodes(
    database: Database,
    client: Client,
    workspace_id: WorkspaceId,
    *,
    session: ProviderSession | None = None,
    stale_after: float = STALE_AFTER_SECONDS,
) -> tuple[Episode, ...]:
    """Detach and close the stale episodes of `workspace_id`, and return those that were closed.

    `session` and `stale_after` select episodes as in `iter_episodes`. The ledger checks each age
    again, so an episode that becomes active after it was listed is not closed.
    """
    older_than = ceil(stale_after)
    recovered_episodes = []
    for summary in iter_episodes(database, workspace_id, session=session, stale_after=stale_after):
        if summary.freshness != "stale":
            continue
        episode = summary.episode
        if episode.state == "open":
            client.transition(workspace_id, episode.id, "detach", older_than=older_than)
        reply = client.transition(workspace_id, episode.id, "recover", older_than=older_than)
        if isinstance(reply, EpisodeNow):
            recovered_episodes.append(reply.episode)
    return tuple(recovered_episodes)


def _format_transition_error(episode: Episode, action: EpisodeAction) -> str:
    allowed_actions = [name for name in TRANSITIONS if find_next_state(episode.state, name)]
    return (
        f"Episode {episode.id} is {episode.state}, so it cannot {action}. It can"
        f" {' or '.join(allowed_actions)}."
    )
