"""The expiring Redis key through which a live owner advertises that it serves a workspace."""

import threading
from contextlib import suppress

import msgspec
from redis import RedisError

from settleq.broker.connection import connect_redis, translate_redis_errors
from settleq.broker.connection_pool import RawConnectionPool
from settleq.broker.keys import RedisKeys
from settleq.broker.producer import Producer
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import ArgumentError
from settleq.protocol.profile import PROFILE
from settleq.protocol.reads import OwnerPresence
from settleq.protocol.values import WorkspaceId

_PRESENCE_TTL_SECONDS = 5
_HEARTBEAT_INTERVAL_SECONDS = 1

_encode_json = msgspec.json.Encoder().encode


def parse_presence(data: bytes | str | None) -> OwnerPresence | None:
    """Decode `data`, the value of a presence key. Return None if it is missing or malformed."""
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.json.decode(data or b"", type=OwnerPresence)
    return None


async def fetch_presence(producer: Producer, workspace: str) -> OwnerPresence | None:
    """Fetch the presence of the owner of `workspace`, or None if no owner is serving it.

    Raises `UnavailableError` if Redis fails.
    """
    (data,) = await producer.transport.execute(
        ("GET", producer.keys.format_presence_key(workspace))
    )
    return parse_presence(data)


def format_no_owner_message(workspace: str) -> str:
    """Return the error text and the remedy for a `workspace` that has no presence key."""
    return (
        f"No owner is serving workspace {workspace}. Start one with `settleq up REPO` or"
        " `settleq owner REPO`."
    )


class PresencePublisher:
    """The writer of one workspace's presence key, safe to share between threads.

    Every method but `close` raises `UnavailableError` if Redis fails.
    """

    def __init__(
        self,
        redis_url: str,
        queue: str,
        workspace_id: WorkspaceId,
        *,
        repository_copy_id: str,
        repository_path: str,
    ) -> None:
        self._redis = connect_redis(redis_url)
        self._pool = RawConnectionPool(self._redis)
        self._key = RedisKeys(queue).format_presence_key(workspace_id)
        self._workspace_id = workspace_id
        self._repository_copy_id = repository_copy_id
        # A path can contain surrogate escapes, which JSON cannot encode.
        self._repository_path = repository_path.encode(errors="replace").decode()
        self._presence: OwnerPresence | None = None
        self._heartbeat_deadline = Deadline(_HEARTBEAT_INTERVAL_SECONDS)
        self._lock = threading.Lock()

    def check_connection(self) -> None:
        """Ping Redis."""
        with translate_redis_errors():
            self._redis.ping()

    def validate_single_owner(self) -> None:
        """Raise `ArgumentError` if another copy of the repository is serving the workspace.

        The owners of one copy share a file lock, so any other live owner has another copy. After
        the first `publish` the key is this owner's, and nothing is checked.
        """
        if self._presence is not None:
            return
        with translate_redis_errors():
            presence = parse_presence(self._redis.get(self._key))
        if presence and presence.repository_copy_id != self._repository_copy_id:
            raise ArgumentError(
                f"Workspace {self._workspace_id} is being served from another copy of this"
                f" repository. Stop that owner and wait {_PRESENCE_TTL_SECONDS} s, or choose"
                " another `workspace`.",
                parameter="workspace",
            )

    def publish(self, revision: int, publish_error: str | None) -> None:
        """Advertise `revision`, with the `publish_error` if the branch could not be moved to it."""
        with self._lock:
            self._presence = OwnerPresence(
                self._repository_copy_id,
                self._repository_path,
                revision,
                publish_error,
                PROFILE.tools,
            )
            self._write_key()

    def send_heartbeat(self) -> None:
        """Renew the key's TTL, if the key has been published and a heartbeat is due."""
        with self._lock:
            if self._presence and self._heartbeat_deadline.is_expired:
                self._write_key()

    def close(self) -> None:
        """Delete the key if this owner published it, and close the connections."""
        if self._presence:
            with suppress(RedisError):
                self._redis.delete(self._key)
        self._pool.close()
        self._redis.close()

    def _write_key(self) -> None:
        self._heartbeat_deadline.reset()
        value = _encode_json(self._presence)
        with translate_redis_errors():
            self._pool.execute(("SET", self._key, value, "EX", _PRESENCE_TTL_SECONDS))
