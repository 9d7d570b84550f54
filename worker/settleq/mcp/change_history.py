"""The latest change of each path in a server's episode, as the ledger has it."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from settleq.client.workspace import AsyncWorkspace
from settleq.mcp.episode import ServerEpisode
from settleq.protocol.commands import Get
from settleq.protocol.episodes import EpisodeId
from settleq.protocol.replies import AcceptedEdit, EpisodeEdits
from settleq.protocol.values import OperationId

type _NumberedOperation = tuple[int, OperationId]


class ChangeHistory:
    """An index of the accepted edits of `episode`. It is only a cache, so a restart loses none."""

    def __init__(self, workspace: AsyncWorkspace, episode: ServerEpisode) -> None:
        self._workspace = workspace
        self._episode = episode
        self._episode_index = 0
        self._cursor = 0
        self._edit_count = 0
        self._latest_at: dict[str, _NumberedOperation] = {}
        self._latest_under: dict[str, _NumberedOperation] = {}

    async def refresh(self, timeout: float) -> tuple[OperationId, ...]:
        """Index the edits that the ledger has accepted since, and return any pending operations."""
        while True:
            page = await self._fetch_page(self._episode.ids[self._episode_index], timeout)
            self._cursor = page.cursor
            for edit in page.edits:
                self._index_edit(edit)
            if page.more:
                continue
            if page.pending or self._episode_index == len(self._episode.ids) - 1:
                return page.pending
            self._episode_index, self._cursor = self._episode_index + 1, 0

    def list_latest(self, paths: Iterable[str]) -> list[OperationId]:
        """Return the latest change of each of `paths`, without duplicates, newest first.

        A change of a directory is a change of each path under it, and the reverse.
        """
        latest = set()
        for path in paths:
            candidates = [
                self._latest_under.get(path),
                *map(self._latest_at.get, _iter_prefixes(path)),
            ]
            latest.add(max(filter(None, candidates), default=None))
        return [operation_id for _, operation_id in sorted(filter(None, latest), reverse=True)]

    async def _fetch_page(self, episode_id: EpisodeId, timeout: float) -> EpisodeEdits:
        command = Get(workspace=self._workspace.name, episode=episode_id, edits_after=self._cursor)
        return await self._workspace.client.session.request(command, timeout, EpisodeEdits)

    def _index_edit(self, edit: AcceptedEdit) -> None:
        self._edit_count += 1
        for path in edit.paths:
            self._latest_at[path] = self._edit_count, edit.operation
            self._latest_under |= dict.fromkeys(_iter_prefixes(path), self._latest_at[path])


def _iter_prefixes(path: str) -> Iterator[str]:
    """Yield each ancestor directory of `path`, and then `path`."""
    return accumulate(path.split("/"), lambda prefix, name: f"{prefix}/{name}")
