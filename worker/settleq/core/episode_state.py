"""The state machine of an episode, which is one agent's run in a workspace.

                        ┌───────── close ─────────────────────┐
                        │                                     ▼
    (none) ── open ─▶ open ── detach ─▶ detached ─ recover ─▶ closed
                        ▲                   │
                        └───── resume ──────┘

`resume` and `checkpoint` also lead from `open` to `open`. `closed` is final. Only a command changes
the state, and the passage of time never does. Time changes only the freshness, which is derived
from the last activity. `recover` requires a stale episode, so that it does not close the episode of
an agent that is about to resume.

`TRANSITIONS` is the whole machine. The rules refuse an action that it does not allow as
`bad_transition`, and the reducer treats a stored fact that contradicts it as corruption.
"""

from typing import Final, NamedTuple

from settleq.protocol.episodes import (
    STALE_AFTER_SECONDS,
    Episode,
    EpisodeAction,
    EpisodeState,
    Freshness,
)
from settleq.protocol.values import TimestampMicros, to_timestamp


class EpisodeTransition(NamedTuple):
    """The states that allow an action, and its resulting state. `None` means not yet opened."""

    source_states: tuple[EpisodeState | None, ...]
    target_state: EpisodeState


TRANSITIONS: Final[frozendict[EpisodeAction, EpisodeTransition]] = frozendict(
    {
        "open": EpisodeTransition((None,), "open"),
        "resume": EpisodeTransition(("detached", "open"), "open"),
        "checkpoint": EpisodeTransition(("open",), "open"),
        "detach": EpisodeTransition(("open",), "detached"),
        "close": EpisodeTransition(("open",), "closed"),
        "recover": EpisodeTransition(("detached",), "closed"),
    }
)


def find_next_state(state: EpisodeState | None, action: EpisodeAction) -> EpisodeState | None:
    """Return the state after `action`, or `None` if `state` does not allow it."""
    source_states, target_state = TRANSITIONS[action]
    return target_state if state in source_states else None


def get_last_activity(episode: Episode, last_edit_time: TimestampMicros | None) -> TimestampMicros:
    """Return the later of `episode.seen_at` and `last_edit_time`."""
    return max(to_timestamp(episode.seen_at), last_edit_time or TimestampMicros(0))


def get_freshness(
    episode: Episode,
    last_edit_time: TimestampMicros | None,
    now: TimestampMicros,
    stale_after_seconds: float = STALE_AFTER_SECONDS,
) -> Freshness:
    """Classify `episode` by the time between its last activity and `now`.

    It is `stale` after `stale_after_seconds`, and `aging` after a third of that. It is `invalid` if
    its last activity is later than `now`. `last_edit_time` is `None` if it has made no edit.
    """
    if episode.state == "closed":
        return "unknown"  # A closed episode has no further activity to measure.
    idle_seconds = (now - get_last_activity(episode, last_edit_time)) / 1_000_000
    if idle_seconds < 0:
        return "invalid"
    if idle_seconds > stale_after_seconds:
        return "stale"
    return "aging" if idle_seconds > stale_after_seconds / 3 else "fresh"
