"""Diagnostics for the Redis server's configuration, and for its user's permissions."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from redis import Redis, ResponseError

from settleq.broker.keys import RedisKeys
from settleq.broker.permissions import Permission, PermissionKind, list_missing_permissions
from settleq.broker.status import fetch_queue_status
from settleq.protocol.diagnostics import Diagnostic

_MIN_REDIS_VERSION = (6, 2)
_ACTIONS: frozendict[PermissionKind, str] = frozendict(
    {"command": "run", "key": "read and write the keys", "channel": "use the channels"}
)


def iter_redis_diagnostics(redis: Redis, queue: str) -> Iterator[Diagnostic]:
    """Yield a diagnostic for unsafe settings, missing permissions, and a `queue` with no worker.

    Nothing is written or published. Raises `RedisError` if `redis` fails.
    """
    username = redis.get_connection_kwargs().get("username") or "default"
    try:
        info = redis.info()
    except ResponseError:  # INFO is in the category @dangerous, which many users are denied.
        info = None
    is_replica = info is not None and info.get("role") != "master"  # It refuses to queue a write.
    keys = RedisKeys.from_client(redis, queue)
    missing_permissions = [] if is_replica else list_missing_permissions(redis, keys)
    yield from _iter_permission_diagnostics(username, missing_permissions)
    if info is not None:
        yield from _iter_setting_diagnostics(info)
    elif Permission("command", "SELECT") not in missing_permissions:
        yield Diagnostic(
            "warning",
            f"The Redis user {username} cannot run INFO, so the server's version, eviction policy"
            " and persistence were not checked."
            f" {_format_grant(username, [Permission('command', 'INFO')])}",
        )
    if not missing_permissions and not fetch_queue_status(redis, queue).workers:
        yield Diagnostic(
            "warning", f"No worker is serving the queue {queue}. Run `settleq worker`."
        )


def _iter_permission_diagnostics(
    username: str, missing_permissions: Sequence[Permission]
) -> Iterator[Diagnostic]:
    for kind, action in _ACTIONS.items():
        if permissions := [item for item in missing_permissions if item.kind == kind]:
            names = ", ".join(permission.name for permission in permissions)
            yield Diagnostic(
                "problem",
                f"The Redis user {username} cannot {action} {names}."
                f" {_format_grant(username, permissions)}",
            )


def _format_grant(username: str, permissions: Sequence[Permission]) -> str:
    arguments = shlex.join([username, *(permission.rule for permission in permissions)])
    return f"Grant that with `ACL SETUSER {arguments}`, and check again."


def _iter_setting_diagnostics(info: Mapping[str, object]) -> Iterator[Diagnostic]:
    """Check the settings in `info`, from INFO, because hosted servers often disable CONFIG."""
    version = str(info["redis_version"])
    if tuple(map(int, version.split(".")[:2])) < _MIN_REDIS_VERSION:
        yield Diagnostic("problem", f"Redis {version} is unsupported. Upgrade it to 6.2 or later.")
    if info.get("cluster_enabled"):
        yield Diagnostic("problem", "Redis Cluster is unsupported. Use a single server.")
    if info.get("role") != "master":
        yield Diagnostic("problem", "This Redis server is a replica. Use the primary's URL.")
    if (policy := info.get("maxmemory_policy")) != "noeviction":
        yield Diagnostic(
            "problem",
            f"Redis may evict queued commands under the policy {policy}. Set maxmemory-policy to"
            " noeviction.",
        )
    if not info.get("aof_enabled"):
        yield Diagnostic(
            "warning",
            "A restart of Redis would drop queued commands, and their producers would have to"
            " resend them. Set appendonly to yes.",
        )
