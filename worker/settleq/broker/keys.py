"""The names of Redis keys and channels. `scripts/keys.lua` defines them for the Lua scripts."""

import re
from importlib.resources import files
from typing import Self

from settleq.broker.connection import Redis, get_database_number

QUEUES_KEY = "rq:queues"
SUSPENDED_KEY = "rq:suspended"
_INDENT_AND_COMMENT = re.compile(r"^ *(--.*)?", re.MULTILINE)


class RedisKeys:
    """The keys and channels of the queue named `queue`, in the database `database_number`."""

    def __init__(self, queue: str, database_number: int = 0) -> None:
        self.queue_name = queue
        self.queue_key = f"rq:queue:{queue}"
        """The list of queued job ids."""
        self.finished_key = f"rq:finished:{queue}"
        """The sorted set of finished job ids."""
        self.clock_offset_key = f"{queue}:clock-offset"
        """The seconds by which the database's clock is ahead of Redis's, if they differ."""
        self.write_probe_key = f"{queue}:write-probe"
        """A key that never exists. Deleting it is a write, which a replica refuses."""
        self.channel_suffix = f"@{database_number}" if database_number else ""
        """The end of each channel name, since all databases of a server share its channels.

        A queue name could imitate any prefix, but the ids that end a name never contain `@`.
        """

    @classmethod
    def from_client(cls, redis: Redis, queue: str) -> Self:
        """Return the keys and channels of `queue` in the database that `redis` selects."""
        return cls(queue, get_database_number(redis))

    def format_job_key(self, job_id: str) -> str:
        """Return the key of RQ's hash for `job_id`."""
        return f"rq:job:{job_id}"

    def format_results_key(self, job_id: str) -> str:
        """Return the key of the stream that receives the reply to `job_id`."""
        return f"rq:results:{job_id}"

    def format_lease_key(self, worker_name: str) -> str:
        """Return the key of the list of job ids that `worker_name` has leased."""
        return f"{self.queue_name}:lease:{worker_name}"

    def format_wake_up_channel(self, workspace_id: str) -> str:
        """Return the channel for the wake-ups of every operation in `workspace_id`."""
        return f"{self.queue_name}:wake:{workspace_id}{self.channel_suffix}"

    def format_notification_channel(self, workspace_id: str, operation_id: str) -> str:
        """Return the channel for `operation_id` alone, so that no other change wakes its waiter.

        A message is the operation's reply in base64 if the worker has it, and otherwise a wake-up.
        """
        return f"{self.queue_name}:news:{workspace_id}:{operation_id}{self.channel_suffix}"

    def format_presence_key(self, workspace_id: str) -> str:
        """Return the key that exists while an owner serves `workspace_id`."""
        return f"{self.queue_name}:owner:{workspace_id}"

    def format_run_key(self, workspace_id: str, operation_id: str) -> str:
        """Return the key of the `RunLease` of `operation_id`."""
        return f"{self.queue_name}:run:{workspace_id}:{operation_id}"

    def format_read_requests_key(self, workspace_id: str) -> str:
        """Return the key of the list of read requests for the owner of `workspace_id`."""
        return f"{self.queue_name}:reads:{workspace_id}"

    def format_read_response_key(self, request_id: str) -> str:
        """Return the key of the list that receives the response to `request_id`."""
        return f"{self.queue_name}:read:{request_id}"


def load_script(*script_names: str) -> str:
    """Return the concatenated Lua sources of `script_names`, prefixed with `keys.lua`.

    The first argument of every script is the queue name.
    """
    directory = files(__package__) / "scripts"
    sources = ((directory / f"{stem}.lua").read_text("utf-8") for stem in ("keys", *script_names))
    # A producer sends the source with every command, and Redis hashes it each time.
    return _INDENT_AND_COMMENT.sub("", "".join(sources))
