"""The async interface of a producer's connection to Redis, and its blocking implementation.

The producer's logic is written once, as coroutines. Over a `BlockingTransport` they never suspend,
so `run_sync` can run one to completion without an event loop.
"""

import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, runtime_checkable

from settleq.broker.connection import connect_redis, get_database_number, translate_redis_errors
from settleq.broker.connection_pool import RawConnectionPool, RedisCommand, Subscription


class MessageReceiver(Protocol):
    """The receiving end of a subscription."""

    async def __call__(self, timeout: float) -> bytes | None:
        """Return the next message, or None after `timeout` seconds, or raise `UnavailableError`."""


@runtime_checkable
class Transport(Protocol):
    """The I/O that a producer performs."""

    database_number: int
    """The Redis database that the connections select."""

    async def execute(self, *commands: RedisCommand) -> list[Any]:
        """Return the responses to `commands` after one round trip, or raise `UnavailableError`."""

    def subscribe(self, channel: str) -> AbstractAsyncContextManager[MessageReceiver]:
        """Subscribe to `channel`. Entering waits for confirmation, or raises `UnavailableError`."""

    async def sleep(self, delay: float) -> None:
        """Wait for `delay` seconds."""

    async def run_shielded[T](self, cleanup: Coroutine[Any, Any, T]) -> T:
        """Run `cleanup` to its end, even if the calling task is cancelled."""

    async def close(self) -> None:
        """Close the connections."""


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine`, which must never suspend, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a coroutine over a BlockingTransport must never suspend")


class BlockingTransport:
    """A thread-safe `Transport` on blocking sockets. An invalid `url` raises `SetupError`."""

    def __init__(self, url: str) -> None:
        redis = connect_redis(url)
        self.database_number = get_database_number(redis)
        self._command_pool = RawConnectionPool(redis)
        self._subscription_pool = RawConnectionPool(redis)

    async def execute(self, *commands: RedisCommand) -> list[Any]:
        with translate_redis_errors():
            return self._command_pool.execute(*commands)

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[MessageReceiver]:
        async def receive_message(timeout: float) -> bytes | None:
            with translate_redis_errors():
                return subscription.receive_message(timeout)

        # Connecting takes longer than the rest of an edit, so these connections are pooled too.
        connection = self._subscription_pool.acquire()
        subscription = Subscription(connection, channel)
        with connection:
            with translate_redis_errors():
                subscription.start()
            yield receive_message
        self._subscription_pool.release(connection)

    async def sleep(self, delay: float) -> None:
        time.sleep(delay)

    async def run_shielded[T](self, cleanup: Coroutine[Any, Any, T]) -> T:
        return await cleanup

    async def close(self) -> None:
        self._command_pool.close()
        self._subscription_pool.close()
