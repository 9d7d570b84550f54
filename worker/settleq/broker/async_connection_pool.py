"""Raw commands and responses on redis-py's asyncio connections, which belong to one event loop.

Every class here raises `RedisError` when the connection fails.
"""

from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from hiredis import pack_command
from redis import RedisError, ResponseError
from redis.asyncio import Redis

from settleq.broker.connection_pool import RedisCommand
from settleq.broker.failover import DemotionDetector


class AsyncRawConnection:
    """One task's connection to the server of `redis`. The first `send` connects."""

    def __init__(self, redis: Redis) -> None:
        pool = redis.connection_pool
        self._connection: Any = pool.connection_class(**pool.connection_kwargs)
        self._detector = DemotionDetector(pool.connection_kwargs)

    async def send(self, *commands: RedisCommand) -> None:
        """Write `commands` to the socket in one call."""
        packed_commands = map(pack_command, commands)  # type: ignore[arg-type]
        await self._connection.send_packed_command(b"".join(packed_commands))

    async def receive(self, timeout: float | None = None) -> Any:
        """Return the oldest unread response, or None after `timeout` seconds.

        An error response is returned, not raised.
        """
        try:
            return await self._connection.read_response(timeout=timeout)
        except ResponseError as error:
            self._detector.raise_if_demoted(error)
            return error

    def validate_primary(self) -> None:
        """Raise `RedisError` if the server has been demoted since this connection was created."""
        self._detector.validate_connection()

    async def is_reusable(self) -> bool:
        """Return whether this is still connected to the primary, with no unread response."""
        with suppress(RedisError):
            self.validate_primary()
            return not await self._connection.can_read()
        return False

    async def close(self, *, wait: bool = False) -> None:
        """Disconnect. Without `wait` this never suspends, so no cancellation can interrupt it."""
        with suppress(RedisError):
            await self._connection.disconnect(nowait=not wait)


class AsyncConnectionPool:
    """A pool that grows to the peak number of concurrent tasks."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._idle_connections: list[AsyncRawConnection] = []
        self._is_closed = False

    async def acquire(self) -> AsyncRawConnection:
        """Remove and return an idle connection, or return a new one if none is idle."""
        while self._idle_connections:
            connection = self._idle_connections.pop()
            if await connection.is_reusable():
                return connection
            await connection.close()
        return AsyncRawConnection(self._redis)

    async def execute(self, *commands: RedisCommand) -> list[Any]:
        """Run `commands` in one round trip and return their responses, or raise the first error.

        The connection returns to the pool only if all of its responses have been read.
        """
        connection = await self.acquire()
        try:
            await connection.send(*commands)
            responses = [await connection.receive() for _ in commands]
        except BaseException:
            await connection.close()
            raise
        if self._is_closed:
            await connection.close()
        else:
            self._idle_connections.append(connection)
        for response in responses:
            if isinstance(response, Exception):
                raise response
        return responses

    async def close_on_exit(self) -> AsyncGenerator[None]:
        """Yield once, and close the pool when this generator is closed.

        An event loop has no shutdown callback, but it does close each suspended generator, when
        `asyncio.run` ends or when the generator is garbage collected.
        """
        try:
            yield
        finally:
            self._is_closed = True
            while self._idle_connections:
                await self._idle_connections.pop().close(wait=True)
