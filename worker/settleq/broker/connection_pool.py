"""Raw commands and responses on redis-py's blocking connections.

redis-py's client, pool and pipeline spend more time on a command than the server does. Its
pipeline also keeps the responses that a `KeyboardInterrupt` leaves unread, and the next call would
receive them as its own. Every class here raises `RedisError` when the connection fails.
"""

import os
from typing import Any

from hiredis import pack_command
from redis import InvalidResponse, Redis, RedisError, ResponseError

type RedisCommand = tuple[str | bytes | int | float, ...]


class RawConnection:
    """One thread's connection to the server of `redis`.

    Sending and receiving are separate calls, so the thread can work while Redis runs a command.
    An exception inside `with connection` closes the socket, and the next `send` reconnects.
    """

    def __init__(self, redis: Redis) -> None:
        self._pool = redis.connection_pool
        self._connection: Any = None

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def send(self, *commands: RedisCommand) -> None:
        """Write `commands` to the socket in one call, connecting first if necessary."""
        if self._connection is None:
            self._connection = self._pool.connection_class(**self._pool.connection_kwargs)
        packed_commands = map(pack_command, commands)  # type: ignore[arg-type]
        self._connection.send_packed_command([b"".join(packed_commands)])

    def has_response(self, timeout: float = 0) -> bool:
        """Return whether a response is readable within `timeout` seconds."""
        return bool(self._connection.can_read(timeout))

    def receive(self) -> Any:
        """Return the oldest unread response. An error response is returned, not raised."""
        try:
            return self._connection.read_response()
        except ResponseError as error:
            return error
        except InvalidResponse as error:
            # hiredis reports a failed allocation as a protocol error, which looks like an outage.
            if str(error) == "Out of memory":
                raise MemoryError from None
            raise

    def prepare_for_reuse(self) -> None:
        """Discard the responses that arrived while the connection was idle.

        Close the connection if the server has disconnected, or if it was inherited through a fork.
        """
        if self.is_open and self._connection.pid != os.getpid():
            self.close()
        try:
            while self.is_open and self.has_response():
                self.receive()
        except RedisError:
            self.close()

    def close(self) -> None:
        """Disconnect, which discards all unread responses."""
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.close()


class RawConnectionPool:
    """A thread-safe pool that grows to the peak number of concurrent callers."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._idle_connections: list[RawConnection] = []

    def acquire(self) -> RawConnection:
        """Return an idle connection, or a new one if none is idle."""
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            return RawConnection(self._redis)
        connection.prepare_for_reuse()
        return connection

    def release(self, connection: RawConnection) -> None:
        """Return `connection` to the pool."""
        self._idle_connections.append(connection)

    def execute(self, *commands: RedisCommand) -> list[Any]:
        """Run `commands` in one round trip and return their responses, or raise the first error."""
        connection = self.acquire()
        with connection:
            connection.send(*commands)
            responses = [connection.receive() for _ in commands]
        self.release(connection)
        for response in responses:
            if isinstance(response, Exception):
                raise response
        return responses

    def close(self) -> None:
        """Close the idle connections. The pool remains usable."""
        connections, self._idle_connections = self._idle_connections, []
        for connection in connections:
            connection.close()


class Subscription:
    """A subscription to `channel`, which replaces any earlier subscription on `connection`."""

    def __init__(self, connection: RawConnection, channel: str) -> None:
        self._connection = connection
        self._channel = channel

    def start(self) -> None:
        """Subscribe, and wait for the server's confirmation."""
        with self._connection:
            self._connection.send(("UNSUBSCRIBE",), ("SUBSCRIBE", self._channel))
            while self._receive_response()[0] != b"subscribe":
                pass  # Discard the responses of the earlier subscription.

    def stop(self) -> None:
        """Unsubscribe without waiting for the server's confirmation."""
        with self._connection:
            self._connection.send(("UNSUBSCRIBE",))

    def receive_message(self, timeout: float) -> bytes | None:
        """Return the next message, or None after `timeout` seconds. Resubscribe if disconnected."""
        if not self._connection.is_open:
            self.start()
        with self._connection:
            return self._receive_response()[2] if self._connection.has_response(timeout) else None

    def _receive_response(self) -> Any:
        response = self._connection.receive()
        if isinstance(response, Exception):
            raise response
        return response
