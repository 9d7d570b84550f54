"""The status of a queue, its workers and its owners, as Redis reports it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import Struct
from redis import Redis, ResponseError

from settleq.broker.keys import SUSPENDED_KEY, RedisKeys, load_script
from settleq.broker.presence import parse_presence
from settleq.protocol.reads import OwnerPresence
from settleq.protocol.values import OperationId, WorkspaceId


class QueueStatus(Struct, frozen=True):
    """A snapshot of one queue. The field names are keys of `settleq status --json`."""

    name: str
    depth: int
    """The number of queued jobs, excluding leased ones."""
    age_seconds: float | None
    """The age of the oldest queued job: 0 if there is none, and None if it has no timestamp."""
    workers: int
    """The number of live workers."""
    suspended: bool
    """Whether `rq suspend` is in effect."""


def fetch_queue_status(redis: Redis, queue: str) -> QueueStatus:
    """Return the status of `queue`, or raise `RedisError`."""
    keys = RedisKeys(queue)
    age_seconds = _fetch_oldest_job_age(redis, keys)
    return QueueStatus(
        name=queue,
        depth=redis.llen(keys.queue_key),
        age_seconds=age_seconds,
        workers=redis.eval(load_script("count_workers"), 0, queue),
        suspended=bool(redis.exists(SUSPENDED_KEY)),
    )


def fetch_owner_presences(
    redis: Redis, queue: str, workspace_ids: Sequence[str]
) -> list[OwnerPresence | None]:
    """Return the owner's presence, or None, for each of `workspace_ids`, or raise `RedisError`."""
    presence_keys = map(RedisKeys(queue).format_presence_key, workspace_ids)
    return [parse_presence(data) for data in redis.mget(presence_keys)]


def fetch_running_workspace_ids(
    redis: Redis, queue: str, holders: Mapping[WorkspaceId, OperationId]
) -> set[str]:
    """Return the workspaces in `holders` whose operation has a run that renews its `RunLease`.

    An owner that does not use `Operation` has no lease, so it may be alive too. Raises
    `RedisError` if Redis fails.
    """
    run_keys = [RedisKeys(queue).format_run_key(*holder) for holder in holders.items()]
    tokens = redis.mget(run_keys) if run_keys else []
    return {workspace_id for workspace_id, token in zip(holders, tokens, strict=True) if token}


def _fetch_oldest_job_age(redis: Redis, keys: RedisKeys) -> float | None:
    job_id = redis.lindex(keys.queue_key, 0)
    if job_id is None:
        return 0
    if isinstance(job_id, bytes):
        with suppress(ResponseError, TypeError, ValueError):  # Any part of a job can be malformed.
            timestamp = redis.hget(keys.format_job_key(job_id.decode()), "enqueued_at")
            if isinstance(timestamp, bytes):
                enqueued_at = datetime.fromisoformat(timestamp.decode())
                seconds, microseconds = redis.time()  # This host's clock may be wrong.
                now = datetime.fromtimestamp(seconds + microseconds / 1_000_000, UTC)
                return max(0, (now - enqueued_at).total_seconds())
    return None
