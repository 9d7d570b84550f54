"""The wire types of episodes. An episode is one agent's run in a workspace."""

from datetime import datetime
from typing import Annotated, Literal, NewType

import msgspec

from settleq.protocol.values import ID_FORMAT, NAME_FORMAT, Head, StrictStruct

EpisodeId = NewType("EpisodeId", str)
SessionId = NewType("SessionId", str)
"""A model provider's id for a conversation. It is used only to search for episodes."""
WorkerId = NewType("WorkerId", str)
"""The id of the process or host that runs the agent."""
TaskId = NewType("TaskId", str)

EpisodeState = Literal["open", "detached", "closed"]
EpisodeAction = Literal["open", "resume", "checkpoint", "detach", "close", "recover"]
Freshness = Literal["fresh", "aging", "stale", "unknown", "invalid"]

STALE_AFTER_SECONDS = 1800


class ProviderSession(StrictStruct, frozen=True):
    """A session id qualified by its provider, since two providers may use the same id."""

    provider: Annotated[str, NAME_FORMAT]
    id: Annotated[SessionId, ID_FORMAT]


class Labels(StrictStruct, frozen=True):
    """Metadata for searching episodes. No rule depends on it."""

    session: ProviderSession | None = None
    task: Annotated[TaskId, ID_FORMAT] | None = None
    worker: Annotated[WorkerId, ID_FORMAT] | None = None


class Episode(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """The current state of an episode."""

    id: EpisodeId
    state: EpisodeState
    labels: Labels
    opened_at: datetime
    seen_at: datetime
    """The time of the last `open`, `resume` or `checkpoint`."""
    checkpoints: int
    """The number of checkpoints."""
    head: Head
    """The workspace's head at the `open` or the last `checkpoint`."""
    closed_at: datetime | None = None
    closed_by: EpisodeAction | None = None
