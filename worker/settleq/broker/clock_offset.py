"""The difference between the database's clock, which judges deadlines, and Redis's.

A producer reaches only Redis, so `enqueue_jobs.lua` derives its deadline from Redis's time and the
offset that workers publish here.
"""

from collections.abc import Callable

from redis import Redis

from settleq.broker.keys import RedisKeys
from settleq.protocol.values import TimestampMicros

_MIN_OFFSET_SECONDS = 0.5
"""A smaller offset is within the margin that a client adds to its deadline."""


def publish_clock_offset(
    redis: Redis, queue: str, read_database_clock: Callable[[], TimestampMicros]
) -> None:
    """Measure the offset, and store it for the producers of `queue`, or raise `RedisError`."""
    # Redis is read first, so a delay between the two readings can only make a deadline later.
    seconds, microseconds = redis.time()
    offset_seconds = (read_database_clock() - microseconds) / 1e6 - seconds
    key = RedisKeys(queue).clock_offset_key
    if abs(offset_seconds) < _MIN_OFFSET_SECONDS:
        redis.delete(key)
    else:
        redis.set(key, offset_seconds)
