"""Lookups of the workers that are registered with RQ, and of the jobs that they have leased."""

from redis import Redis
from rq import Worker

from settleq.broker.keys import RedisKeys


def fetch_worker_names(redis: Redis) -> dict[int | None, str]:
    """Return the name of each worker that is registered in `redis`, by its process id."""
    return {worker.pid: worker.name for worker in Worker.all(redis)}


def count_leased_jobs(redis: Redis, queue: str, worker_name: str) -> int:
    """Return the number of jobs of `queue` that `worker_name` has leased and not replied to."""
    return redis.llen(RedisKeys(queue).format_lease_key(worker_name))
