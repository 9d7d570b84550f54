"""The blocking API: the coroutines of the asyncio API, run over a blocking transport."""

from collections.abc import Callable, Coroutine
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Self

from settleq.broker.transport import BlockingTransport, run_sync
from settleq.client.async_client import DEFAULT_TIMEOUT, AsyncClient
from settleq.client.type_validation import validate_arguments
from settleq.client.workspace import AsyncWorkspace
from settleq.protocol.episodes import EpisodeId
from settleq.settings import Settings


def _make_blocking[**P, R](
    async_method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Any, P], R]:
    """Wrap `async_method`, with its types, for a class that holds its instance in `_delegate`."""

    @wraps(async_method)
    def blocking_method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return run_sync(async_method(self._delegate, *args, **kwargs))

    return blocking_method


class Client:
    """A blocking producer that is safe to share between threads.

    Its parameters, calls and exceptions are those of `AsyncClient`.
    """

    @validate_arguments
    def __init__(
        self,
        redis_url: str | None = None,
        *,
        queue: str | None = None,
        keys: str | None = None,
        home: str | Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.redis_url = Settings(redis_url, home=home).redis_url
        transport = BlockingTransport(self.redis_url)
        self._delegate = AsyncClient(
            redis_url, queue=queue, keys=keys, home=home, timeout=timeout, transport=transport
        )
        self.timeout = timeout
        self.session = self._delegate.session

    @classmethod
    def from_settings(cls, settings: Settings, timeout: float = DEFAULT_TIMEOUT) -> Self:
        """Create a client for the Redis, the queue and the home of `settings`."""
        return cls(
            settings.redis_url, queue=settings.queue, home=settings.home.path, timeout=timeout
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _make_blocking(AsyncClient.close)
    open = _make_blocking(AsyncClient.open)
    admit = _make_blocking(AsyncClient.admit)
    store = _make_blocking(AsyncClient.store)
    settle = _make_blocking(AsyncClient.settle)
    settle_and_get_next = _make_blocking(AsyncClient.settle_and_get_next)
    cancel = _make_blocking(AsyncClient.cancel)
    get = _make_blocking(AsyncClient.get)
    current = _make_blocking(AsyncClient.current)
    head = _make_blocking(AsyncClient.head)
    fetch_presence = _make_blocking(AsyncClient.fetch_presence)
    transition = _make_blocking(AsyncClient.transition)
    episode = _make_blocking(AsyncClient.episode)
    pause = _make_blocking(AsyncClient.pause)
    unpause = _make_blocking(AsyncClient.unpause)
    force_unpause = _make_blocking(AsyncClient.force_unpause)
    move = _make_blocking(AsyncClient.move)
    send = _make_blocking(AsyncClient.send)
    send_many = _make_blocking(AsyncClient.send_many)


class Workspace:
    """Blocking access to the files of a workspace that a Git owner serves.

    Its parameters, calls and exceptions are those of `AsyncWorkspace`.
    """

    @validate_arguments
    def __init__(
        self,
        name: str,
        client: Client | None = None,
        *,
        actor: str | None = None,
        episode: EpisodeId | None = None,
    ) -> None:
        self.name = name
        self.client = client or Client()
        self._delegate = AsyncWorkspace(name, self.client._delegate, actor=actor, episode=episode)

    read = _make_blocking(AsyncWorkspace.read)
    read_bytes = _make_blocking(AsyncWorkspace.read_bytes)
    read_range = _make_blocking(AsyncWorkspace.read_range)
    read_slice = _make_blocking(AsyncWorkspace.read_slice)
    list = _make_blocking(AsyncWorkspace.list)
    glob = _make_blocking(AsyncWorkspace.glob)
    grep = _make_blocking(AsyncWorkspace.grep)
    request_read = _make_blocking(AsyncWorkspace.request_read)
    fetch = _make_blocking(AsyncWorkspace.fetch)
    write = _make_blocking(AsyncWorkspace.write)
    edit = _make_blocking(AsyncWorkspace.edit)
    multi_edit = _make_blocking(AsyncWorkspace.multi_edit)
    patch = _make_blocking(AsyncWorkspace.patch)
    delete = _make_blocking(AsyncWorkspace.delete)
    rename = _make_blocking(AsyncWorkspace.rename)
    apply_entries = _make_blocking(AsyncWorkspace.apply_entries)
