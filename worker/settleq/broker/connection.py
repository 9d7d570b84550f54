"""Creation of Redis clients, and translation of their errors.

`Redis` and `RedisError` are exported for the subclasses of RQ's worker and pool: their base
classes take the raw client and raise its exceptions.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, cast

from redis import Redis as Redis
from redis import RedisError as RedisError
from redis.asyncio import Redis as AsyncRedis

from settleq.broker.failover import add_demotion_detection
from settleq.protocol.errors import SetupError, UnavailableError

_IGNORED_URL_OPTIONS = (
    "protocol=",
    "decode_responses=",
    "health_check_interval=",
    "retry_on_timeout=",
)
"""A URL that other programs share may set these options, which would change the responses."""
_MAX_CAUSE_LENGTH = 300


class _ClientClass[Client](Protocol):
    def from_url(self, url: str, **options: Any) -> Client: ...


def connect_redis(url: str) -> Redis:
    """Return a blocking client for `url`, or raise `SetupError`. It connects on first use."""
    redis = _create_client(Redis, url)
    pool = redis.connection_pool
    pool.connection_class = add_demotion_detection(pool.connection_class)
    return redis


def connect_async_redis(url: str) -> AsyncRedis:
    """Return an asyncio client for `url`, or raise `SetupError`. It connects on first use."""
    return _create_client(AsyncRedis, url)


def get_database_number(redis: Redis | AsyncRedis) -> int:
    """Return the number of the database that the connections of `redis` select."""
    return int(redis.connection_pool.connection_kwargs.get("db") or 0)


def _create_client[Client](client_class: _ClientClass[Client], url: str) -> Client:
    """Create a client that never retries: only the caller knows which commands are idempotent."""
    try:
        client = client_class.from_url(
            _remove_ignored_options(url),
            protocol=2,
            socket_timeout=10,
            socket_connect_timeout=3,
            max_connections=10_000,
        )
        # Only a connection's constructor rejects an unknown option. It opens no socket.
        pool = cast(Any, client).connection_pool
        pool.connection_class(**pool.connection_kwargs)
    except TypeError, ValueError, RedisError:
        raise SetupError(
            "SETTLEQ_REDIS_URL is not a Redis URL, or has an unknown option. Write it as"
            " redis://:password@host:6379/0, rediss://…?ssl_ca_certs=FILE or unix:///path."
        ) from None
    ca_path = pool.connection_kwargs.get("ssl_ca_certs")
    if ca_path and not Path(ca_path).is_file():
        raise SetupError(f"There is no file {ca_path}. Correct ssl_ca_certs in the Redis URL.")
    return client


def _remove_ignored_options(url: str) -> str:
    address, _, query = url.partition("?")
    options = [option for option in query.split("&") if not option.startswith(_IGNORED_URL_OPTIONS)]
    return f"{address}?{'&'.join(options)}"


def build_unavailable_error(error: RedisError) -> UnavailableError:
    """Convert `error` to an `UnavailableError` that states its cause and the remedy."""
    # A pipeline's error begins with the failed command, which contains producer text.
    cause = str(error).rpartition("caused error: ")[2].rstrip(".")[:_MAX_CAUSE_LENGTH]
    return UnavailableError(
        f"Redis is unavailable ({cause}). Run `settleq up`, or check the server and"
        " SETTLEQ_REDIS_URL."
    )


@contextmanager
def translate_redis_errors() -> Iterator[None]:
    """Raise `UnavailableError` in place of any `RedisError` from the block."""
    try:
        yield
    except RedisError as error:
        raise build_unavailable_error(error) from None


def suppress_redis_errors() -> AbstractContextManager[None, bool]:
    """Suppress any `RedisError` from the block. An `UnavailableError` still propagates."""
    return suppress(RedisError)
