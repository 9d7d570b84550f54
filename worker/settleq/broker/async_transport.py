"""A producer's connection to Redis on asyncio."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

lazy import anyio

from settleq.broker.async_connection_pool import AsyncConnectionPool, AsyncRawConnection
from settleq.broker.connection import (
    connect_async_redis,
    get_database_number,
    translate_redis_errors,
)
from settleq.broker.connection_pool import RedisCommand
from settleq.broker.transport import MessageReceiver


class AsyncTransport:
    """A `Transport` for any number of event loops. An invalid `url` raises `SetupError`.

    Each loop has its own connections, which close when it shuts down.
    """

    def __init__(self, url: str) -> None:
        self._redis = connect_async_redis(url)
        self.database_number = get_database_number(self._redis)
        self._pools: dict[
            asyncio.AbstractEventLoop, tuple[AsyncConnectionPool, AsyncGenerator[None]]
        ] = {}
        """Each loop's pool, and the generator that closes it."""
        self._cleanup_tasks: set[asyncio.Task[Any]] = set()
        """A loop has only weak references to its tasks."""

    async def execute(self, *commands: RedisCommand) -> list[Any]:
        pool = await self._get_pool()
        with translate_redis_errors():
            return await pool.execute(*commands)

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[MessageReceiver]:
        pool = await self._get_pool()
        subscription = _Subscription(pool, channel)
        try:
            with translate_redis_errors():
                await subscription.start()
            yield subscription.receive_message
        finally:
            await subscription.close()

    async def sleep(self, delay: float) -> None:
        await asyncio.sleep(delay)

    async def run_shielded[T](self, cleanup: Coroutine[Any, Any, T]) -> T:
        # In a cancelled scope, anyio cancels every later await, which the shielded scope prevents.
        # A second `Task.cancel` still ends the wait, and `cleanup` then continues in its own task.
        task = asyncio.create_task(cleanup)
        self._cleanup_tasks.add(task)
        task.add_done_callback(self._cleanup_tasks.discard)
        with anyio.CancelScope(shield=True):
            await asyncio.wait([task])
        return task.result()

    async def close(self) -> None:
        """Close this loop's connections. Every other loop closes its own at its next iteration."""
        pools, self._pools = self._pools, {}
        if entry := pools.get(asyncio.get_running_loop()):
            _, finalizer = entry
            await self.run_shielded(finalizer.aclose())

    async def _get_pool(self) -> AsyncConnectionPool:
        loop = asyncio.get_running_loop()
        if entry := self._pools.get(loop):
            return entry[0]
        for other_loop in self._pools.copy():
            if other_loop.is_closed():
                self._pools.pop(other_loop, None)
        pool = AsyncConnectionPool(self._redis)
        finalizer = pool.close_on_exit()
        await anext(finalizer)
        self._pools[loop] = pool, finalizer
        return pool


class _Subscription:
    """A subscription to `channel`, on a connection that it takes from `pool` and never returns."""

    def __init__(self, pool: AsyncConnectionPool, channel: str) -> None:
        self._pool = pool
        self._channel = channel
        self._connection: AsyncRawConnection | None = None

    async def start(self) -> AsyncRawConnection:
        """Subscribe, wait for the server's confirmation, and return the connection."""
        self._connection = connection = await self._pool.acquire()
        await connection.send(("SUBSCRIBE", self._channel))
        if isinstance(response := await connection.receive(), Exception):
            raise response
        return connection

    async def receive_message(self, timeout: float) -> bytes | None:
        """Return the next message, or None after `timeout` seconds. Resubscribe if disconnected."""
        with translate_redis_errors():
            try:
                connection = self._connection or await self.start()
                connection.validate_primary()
                response = await connection.receive(timeout)
            except BaseException:
                await self.close()
                raise
        return response[2] if isinstance(response, list) else None

    async def close(self) -> None:
        """Disconnect, which unsubscribes. This never suspends."""
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()
