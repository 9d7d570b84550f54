"""The episode that records the changes of one MCP server."""

import logging
from itertools import count
from typing import NoReturn
from uuid import uuid7

import anyio

from settleq.client.workspace import AsyncWorkspace
from settleq.protocol import replies
from settleq.protocol.episodes import EpisodeId, Labels
from settleq.protocol.errors import SettleqError

log = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_SECONDS = 300
_END_TIMEOUT_SECONDS = 3
_MAX_ID_PREFIX_LENGTH = 120


class ServerEpisode:
    """The episode `episode_id` of `workspace`, or by default a new one, with `labels`.

    A closed episode never reopens, so `ID` is continued by `ID.2`, then by `ID.3`.
    """

    def __init__(
        self, workspace: AsyncWorkspace, episode_id: str | None = None, labels: Labels | None = None
    ) -> None:
        self._workspace = workspace
        self._labels = labels
        self._is_resumable = episode_id is not None
        self.ids = [EpisodeId(f"mcp-{uuid7()}" if episode_id is None else episode_id)]
        """The first id and its successors. All but the last are closed."""

    async def activate(self) -> None:
        """Open or resume the first episode that is not closed, and make changes in it."""
        client, workspace_id = self._workspace.client, self._workspace.name
        for number in count(len(self.ids) + 1):
            episode_id = self.ids[-1]
            is_new = await client.episode(workspace_id, episode_id) is None
            reply = await client.transition(
                workspace_id, episode_id, "open" if is_new else "resume", labels=self._labels
            )
            if not isinstance(reply, replies.AlreadyClosed):
                self._workspace.episode = episode_id
                return
            self.ids.append(EpisodeId(f"{self.ids[0][:_MAX_ID_PREFIX_LENGTH]}.{number}"))

    async def keep_fresh(self) -> NoReturn:
        """Record checkpoints, so that the episode is not recovered as stale."""
        client, workspace_id = self._workspace.client, self._workspace.name
        while True:
            await anyio.sleep(_CHECKPOINT_INTERVAL_SECONDS)
            try:
                reply = await client.transition(workspace_id, self.ids[-1], "checkpoint")
                if isinstance(reply, replies.Refused):  # It was detached.
                    await client.transition(workspace_id, self.ids[-1], "resume")
            except SettleqError as error:
                log.warning("Could not checkpoint episode %s: %s", self.ids[-1], error)

    async def end(self) -> None:
        """Close the episode. If the user named it, only detach it, so that a restart resumes it."""
        await self._workspace.client.transition(
            self._workspace.name,
            self.ids[-1],
            "detach" if self._is_resumable else "close",
            timeout=_END_TIMEOUT_SECONDS,
        )
