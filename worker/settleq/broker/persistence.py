"""Rewriting the files of a Redis server, which retain deleted keys until then."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from redis import Redis, ResponseError

from settleq.internal.deadline import Deadline
from settleq.internal.retry import poll_until

REWRITE_TIMEOUT_SECONDS = 600.0
_POLL_INTERVAL_SECONDS = 0.02
_BUSY_FIELDS = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")


class _PersistenceFile(NamedTuple):
    description: str
    rewrite_command: str
    status_field: str
    """The field of INFO that holds the result of the last `rewrite_command`."""


_APPEND_ONLY_FILE = _PersistenceFile(
    "append-only file", "BGREWRITEAOF", "aof_last_bgrewrite_status"
)
_SNAPSHOT = _PersistenceFile("RDB snapshot", "BGSAVE", "rdb_last_bgsave_status")


def rewrite_files(redis: Redis, timeout: float = REWRITE_TIMEOUT_SECONDS) -> list[str]:
    """Rewrite the append-only file and the snapshot of `redis`, and wait up to `timeout` seconds.

    Return the cause and the remedy for each file that may still hold deleted keys, including those
    of replicas. Raises `RedisError` if Redis fails or denies INFO.
    """
    deadline, info = Deadline(timeout), redis.info()
    problems = [
        f"Redis's {file.description} was not rewritten, because {cause}."
        for file in _iter_files(redis, info)
        if (cause := _rewrite_file(redis, file, deadline))
    ]
    if replica_count := info.get("connected_slaves"):
        problems.append(
            f"Redis has {replica_count} replica(s), each with files of its own. On each, run"
            " BGREWRITEAOF if it has an append-only file, and then BGSAVE."
        )
    return problems


def _iter_files(redis: Redis, info: dict[str, Any]) -> Iterator[_PersistenceFile]:
    if info.get("aof_enabled"):
        yield _APPEND_ONLY_FILE
    if _may_have_snapshot(redis, info):
        yield _SNAPSHOT


def _may_have_snapshot(redis: Redis, info: dict[str, Any]) -> bool:
    """Return whether `redis` may have a snapshot, which `save ""` alone does not rule out."""
    try:
        schedule, directory, file_name = (
            redis.config_get(name).get(name) or "" for name in ("save", "dir", "dbfilename")
        )
    except ResponseError:
        return True
    was_loaded = not info.get("aof_enabled") and info.get("rdb_last_load_keys_loaded")
    was_saved = info.get("rdb_saves") or info.get("rdb_bgsave_in_progress")
    return bool(schedule or was_loaded or was_saved or Path(directory, file_name).is_file())


def _rewrite_file(redis: Redis, file: _PersistenceFile, deadline: Deadline) -> str | None:
    """Rewrite `file` from the current keys, and return the cause and the remedy of a failure."""
    command = file.rewrite_command
    # A rewrite that is already running has forked before the deletion, so it does not count.
    while _wait_until_idle(redis, deadline):
        try:
            redis.execute_command(command)  # type: ignore[no-untyped-call]
        except ResponseError as error:
            if "in progress" in str(error) or "child process is active" in str(error):
                if deadline.is_expired:
                    break
                continue
            return (
                f"the server refused {command} ({str(error).rstrip('. ')}). Allow that command, or"
                " have its administrator run it"
            )
        if not _wait_until_idle(redis, deadline):
            break
        if redis.info("persistence").get(file.status_field) == "ok":
            return None
        return f"{command} failed. Check the server's log, and its free disk space and memory"
    return f"{command} did not finish within {deadline.timeout:g} s. Check the server's log"


def _wait_until_idle(redis: Redis, deadline: Deadline) -> bool:
    """Return whether `redis` has no background rewrite, after waiting until `deadline` at most."""

    def is_idle() -> bool:
        info = redis.info("persistence")
        return not any(map(info.get, _BUSY_FIELDS))

    return poll_until(is_idle, interval=_POLL_INTERVAL_SECONDS, timeout=deadline.remaining_seconds)
