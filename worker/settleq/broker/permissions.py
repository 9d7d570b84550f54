"""The Redis permissions that producers, workers and owners need, and a probe for them.

Redis checks a command against the user's ACL as soon as a transaction queues it. So the probe
queues every command after MULTI, and disconnects without EXEC: none of them ever runs. Unlike
ACL DRYRUN, this works on Redis 6.2, and needs no administrative permission.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from redis import Redis, ResponseError
from redis.exceptions import NoPermissionError

from settleq.broker.connection_pool import RawConnection
from settleq.broker.keys import QUEUES_KEY, SUSPENDED_KEY, RedisKeys

type PermissionKind = Literal["command", "key", "channel"]

_RULE_PREFIXES: frozendict[PermissionKind, str] = frozendict(
    {"command": "+", "key": "~", "channel": "&"}
)
_CHANNEL_COMMANDS = ("PUBLISH", "SUBSCRIBE")
_TARGET = "TARGET"
"""In `_ARGUMENTS`, the placeholder for a key or a channel."""
_ARGUMENTS = frozendict(
    BLMOVE="TARGET TARGET LEFT LEFT 1",
    BLPOP="TARGET 1",
    EVAL="return 0",
    EVALSHA="0 0",
    EXPIRE="TARGET 1",
    HDEL="TARGET field",
    HEXISTS="TARGET field",
    HGET="TARGET field",
    HINCRBY="TARGET field 0",
    HMGET="TARGET field",
    HSET="TARGET field value",
    LINDEX="TARGET 0",
    LPOS="TARGET value",
    LPUSH="TARGET value",
    LRANGE="TARGET 0 0",
    LREM="TARGET 1 value",
    LTRIM="TARGET 0 -1",
    PUBLISH="TARGET message",
    RPUSH="TARGET value",
    SADD="TARGET member",
    SET="TARGET value",
    SREM="TARGET member",
    XADD="TARGET * field value",
    XRANGE="TARGET - +",
    XREAD="STREAMS TARGET 0",
    ZADD="TARGET 0 member",
    ZRANGE="TARGET 0 0",
    ZRANGEBYSCORE="TARGET 0 0",
    ZREM="TARGET member",
    ZREMRANGEBYSCORE="TARGET 0 0",
    ZSCORE="TARGET member",
)
"""Valid arguments for each command that needs more than its key or channel."""


class Permission(NamedTuple):
    """The permission to run a command, or to use the keys or channels that match a pattern."""

    kind: PermissionKind
    name: str

    @property
    def rule(self) -> str:
        """The argument of ACL SETUSER that grants it."""
        name = self.name.lower() if self.kind == "command" else self.name
        return _RULE_PREFIXES[self.kind] + name


def list_required_permissions(keys: RedisKeys) -> list[Permission]:
    """Return every permission that the queue of `keys` needs, besides SELECT of its database."""
    permissions = {Permission("command", "MULTI"), Permission("command", "EXEC")}
    for command, target in _iter_requirements(keys):
        permissions.add(Permission("command", command))
        if target:
            permissions.add(_build_target_permission(command, target))
    return sorted(permissions)


def list_missing_permissions(redis: Redis, keys: RedisKeys) -> list[Permission]:
    """Return the required permissions that the user of `redis` lacks, or raise `RedisError`.

    If SELECT or MULTI is missing, the others cannot be probed, and only that one is returned.
    """
    with closing(RawConnection(redis)) as connection:
        try:
            connection.send(("MULTI",))
        except NoPermissionError:  # Connecting selects the URL's database.
            return [Permission("command", "SELECT")]
        # Nothing else is sent before MULTI has succeeded, because it would run.
        response = connection.receive()
        if _is_command_denied(response):
            return [Permission("command", "MULTI")]
        if isinstance(response, ResponseError):
            raise response
        missing_permissions = set(_probe_requirements(connection, keys))
    with closing(RawConnection(redis)) as connection:
        connection.send(("MULTI",), ("EXEC",))
        connection.receive()
        if "permission" in str(connection.receive()):  # EXEC reports a denial as EXECABORT.
            missing_permissions.add(Permission("command", "EXEC"))
    return sorted(missing_permissions)


def _iter_requirements(keys: RedisKeys) -> Iterator[tuple[str, str]]:
    """Yield each command with each key or channel pattern that it is used on, or with ""."""
    queue = keys.queue_name
    run_key = keys.format_run_key("*", "*")
    commands_by_target = [
        ("", "EVAL EVALSHA PING PUBSUB|NUMSUB TIME UNSUBSCRIBE"),
        # Jobs and their replies.
        (keys.queue_key, "BLMOVE LINDEX LLEN LPOS LPUSH LRANGE LTRIM RPUSH"),
        (keys.format_job_key("*"), "DEL EXISTS EXPIRE HEXISTS HGET HINCRBY HMGET HSET"),
        (keys.format_results_key("*"), "DEL EXPIRE XADD XRANGE XREAD"),
        (keys.finished_key, "EXPIRE ZADD ZREM ZREMRANGEBYSCORE"),
        (f"rq:scheduled:{queue}", "ZRANGEBYSCORE ZREM"),
        (keys.clock_offset_key, "DEL GET SET"),
        (keys.write_probe_key, "DEL"),
        (QUEUES_KEY, "SADD"),
        (SUSPENDED_KEY, "EXISTS"),
        # Workers and their leases.
        ("rq:worker:*", "DEL EXISTS EXPIRE HEXISTS HSET"),
        ("rq:workers", "SADD SREM"),
        (f"rq:workers:{queue}", "SADD SMEMBERS SREM"),
        ("rq:pubsub:*", "SUBSCRIBE"),
        (keys.format_lease_key("*"), "DEL EXISTS LLEN LPOP LPOS LRANGE RPUSH"),
        (f"{queue}:leases", "ZADD ZCARD ZRANGE ZRANGEBYSCORE ZREM ZSCORE"),
        (f"{queue}:claims", "HDEL HGET HSET"),
        (f"{queue}:stalled", "SADD SREM"),
        (f"{queue}:blamed:*", "GETDEL SET"),
        # Notifications.
        (keys.format_wake_up_channel("*"), "PUBLISH SUBSCRIBE"),
        (keys.format_notification_channel("*", "*"), "PUBLISH SUBSCRIBE"),
        # Owners and reads.
        (keys.format_presence_key("*"), "DEL GET MGET SET"),
        (keys.format_read_requests_key("*"), "BLPOP EXPIRE LPOP LREM RPUSH"),
        (keys.format_read_response_key("*"), "BLPOP DEL EXPIRE RPUSH"),
        (run_key, "GET MGET SET"),
        (run_key + keys.channel_suffix, "SUBSCRIBE"),
    ]
    for target, commands in commands_by_target:
        for command in commands.split():
            yield command, target


def _probe_requirements(connection: RawConnection, keys: RedisKeys) -> Iterator[Permission]:
    """Queue each requirement in the open transaction of `connection`, and yield what is denied."""
    requirements = list(_iter_requirements(keys))
    connection.send(*(_build_probe(command, target) for command, target in requirements))
    for command, target in requirements:
        response = connection.receive()
        if _is_command_denied(response):
            yield Permission("command", command)
        elif isinstance(response, NoPermissionError):
            yield _build_target_permission(command, target)


def _build_probe(command: str, target: str) -> tuple[str, ...]:
    arguments = _ARGUMENTS.get(command, _TARGET if target else "").split()
    return *command.split("|"), *(target if word == _TARGET else word for word in arguments)


def _build_target_permission(command: str, target: str) -> Permission:
    return Permission("channel" if command in _CHANNEL_COMMANDS else "key", target)


def _is_command_denied(response: object) -> bool:
    """Return whether `response` denies the command itself, by an ACL or by `rename-command`."""
    return isinstance(response, ResponseError) and (
        "permissions to run" in str(response) or "unknown command" in str(response)
    )
