"""The worker's side of the queue: one script call leases a batch, and one more replies to it.

`scripts/consumer.lua` defines the leases and the attribution of crashes to jobs.
"""

import logging
import time
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha1
from typing import Any, Literal

import msgspec
from redis import Redis
from redis.exceptions import NoScriptError

from settleq.broker import job_codec
from settleq.broker.connection_pool import RawConnection, RawConnectionPool, RedisCommand
from settleq.broker.keys import QUEUES_KEY, RedisKeys, load_script
from settleq.internal.batching import MAX_BATCH_BYTES
from settleq.internal.deadline import Deadline
from settleq.protocol.deliveries import DEAD_LETTER_PREFIX_BYTES, MAX_CRASH_COUNT, InvalidDelivery
from settleq.protocol.replies import Chunk, DeliveryResult, WakeUp
from settleq.protocol.values import WorkspaceId

log = logging.getLogger(__name__)

LEASE_TTL_SECONDS = 6.0
RESULT_TTL_SECONDS = 500
"""The lifetime of a finished job and its reply in Redis. The value is RQ's default."""
DOWNLOAD_TTL_SECONDS = 30
"""The same if the reply is a chunk. A producer that misses it sends the `download` again."""
IDLE_CHECK_SECONDS = 0.75
"""The idle time after which a connection is checked. Redis's minimum client `timeout` is 1 s."""

_LEASE_LOST_MESSAGE = "The lease expired, so another worker will reply to this batch."
_CLAIM_LIMITS = (
    MAX_BATCH_BYTES,
    job_codec.MAX_DATA_BYTES,
    DEAD_LETTER_PREFIX_BYTES,
    MAX_CRASH_COUNT,
    job_codec.MAX_POISON_BYTES,
)
_SCRIPT = load_script("time", "consumer")
_SCRIPT_SHA1 = sha1(_SCRIPT.encode()).hexdigest()
_encode_json = msgspec.json.Encoder().encode

type _HandlerName = Literal[
    "claim_jobs", "send_replies", "renew_lease", "mark_database_outage", "release_lease"
]


class Job(msgspec.Struct, frozen=True, gc=False):
    """A leased RQ job."""

    data: bytes | InvalidDelivery
    """The job's `data` field, or its rejection if the field was too large to fetch."""
    crash_count: int
    """The number of workers that crashed while this was their only leased job."""

    def decode_command_text(self) -> bytes | InvalidDelivery:
        """Return the command text in `data`, or the reason why it has none."""
        if isinstance(self.data, InvalidDelivery):
            return self.data
        if self.crash_count >= MAX_CRASH_COUNT:
            return job_codec.decode_poison_job(self.data, self.crash_count)
        return job_codec.decode_job(self.data)


class LeasedBatch(msgspec.Struct, frozen=True):
    """The result of one claim."""

    jobs: list[Job]
    other_lease_count: int
    """The number of leases that existed before the claim."""
    is_suspended: bool
    """Whether `rq suspend` is in effect."""
    dropped_count: int = 0
    """The number of queued ids that were removed because their job is gone."""


class Consumer:
    """The lease of the worker `worker_name` on `queue`, which expires after `lease_ttl` seconds.

    Only `renew_lease` and `register_queue` may be called from a second thread. Every method raises
    `RedisError` if Redis fails.
    """

    def __init__(
        self,
        redis: Redis,
        queue: str,
        worker_name: str,
        lease_ttl: float,
        *,
        idle_check_interval: float = IDLE_CHECK_SECONDS,
    ) -> None:
        self._connection = RawConnection(redis)
        self._heartbeat_pool = RawConnectionPool(redis)
        self._keys = RedisKeys.from_client(redis, queue)
        self._lease_arguments = worker_name, int(lease_ttl * 1000)
        self._claim_number = 0
        self._leased_job_count = 0
        self._prefetch_count = 0
        """The size of the last batch if it was full, which indicates a backlog, and otherwise 0."""
        self._prefetched_batch: LeasedBatch | None = None
        self._pending_commands: list[RedisCommand] = []
        """The commands whose responses have not been read."""
        self._idle_deadline = Deadline(idle_check_interval)
        self.dropped_job_count = 0
        """The total of `LeasedBatch.dropped_count` over all claims."""

    def claim_jobs(self, max_count: int, timeout: float = 0) -> LeasedBatch:
        """Lease up to `max_count` jobs, waiting up to `timeout` seconds for the first.

        The jobs of expired leases, and of this worker's previous lease, are requeued first.
        """
        prefetched_batch, self._prefetched_batch = self._prefetched_batch, None
        if prefetched_batch and prefetched_batch.jobs:
            return prefetched_batch
        self._leased_job_count = 0
        return self._lease_jobs(max_count, timeout)

    def send_replies(self, results: Sequence[DeliveryResult]) -> bool:
        """Send `results` as the replies to the next jobs of the lease.

        Return False if the lease was lost, in which case its remaining jobs are lost too.
        """
        (owns_lease,) = self._execute_commands(self._build_reply_command(results))
        if not owns_lease:
            log.warning(_LEASE_LOST_MESSAGE)
        return bool(owns_lease)

    def finish_batch(self, results: Sequence[DeliveryResult]) -> None:
        """Send `results` as the last replies of a batch, without waiting for Redis's response.

        Under a backlog the next batch is leased first, so that the worker can apply it while Redis
        stores these replies.
        """
        if self._prefetch_count:
            self._prefetched_batch = self._lease_jobs(self._prefetch_count)
        command = self._build_reply_command(results)
        with self._use_connection():
            self._connection.send(command)
        self._pending_commands.append(command)

    def renew_lease(self) -> None:
        """Restart the TTL of the lease, if this worker still has one."""
        self._heartbeat_pool.execute(_convert_to_eval(self._build_command("renew_lease")))

    def mark_database_outage(self) -> None:
        """Record that the database is unavailable, so that no leased job gets a crash count."""
        self._execute_commands(self._build_command("mark_database_outage"))

    def release_lease(self, *, has_crashed: bool = False) -> None:
        """Requeue the leased jobs. With `has_crashed`, treat them as those of an expired lease."""
        self._prefetched_batch = None
        self._execute_commands(self._build_command("release_lease", int(has_crashed)))

    def register_queue(self) -> None:
        """Add the queue to RQ's set, so that `rq info` lists it even if no producer uses RQ."""
        self._heartbeat_pool.execute(("SADD", QUEUES_KEY, self._keys.queue_key))

    def _lease_jobs(self, max_count: int, timeout: float = 0) -> LeasedBatch:
        # Moving the head of the queue onto itself blocks until there is a job, and removes
        # nothing. The claim is pipelined after it, so Redis runs it as soon as a job arrives.
        key = self._keys.queue_key
        wait_commands = [("BLMOVE", key, key, "LEFT", "LEFT", timeout)] if timeout else []
        self._claim_number += 1
        claim_command = self._build_command(
            "claim_jobs", self._leased_job_count, self._claim_number, max_count, *_CLAIM_LIMITS
        )
        *wait_responses, (lease_count, dropped_count, *job_fields) = self._execute_commands(
            *wait_commands, claim_command
        )
        is_suspended = lease_count < 0
        if dropped_count:
            self._record_dropped_jobs(dropped_count)
        elif not job_fields and (
            is_suspended or any(isinstance(response, Exception) for response in wait_responses)
        ):
            time.sleep(timeout)  # BLMOVE did not block: the queue is suspended, or Redis is full.
        jobs = [
            _build_job(data, crash_count)
            for data, crash_count in zip(job_fields[::2], job_fields[1::2], strict=True)
        ]
        self._leased_job_count += len(jobs)
        self._prefetch_count = max_count if len(jobs) == max_count > 1 else 0
        return LeasedBatch(jobs, max(lease_count, 0), is_suspended, dropped_count)

    def _record_dropped_jobs(self, dropped_count: int) -> None:
        self.dropped_job_count += dropped_count
        log.warning(
            "Dropped %d queued job id(s) whose job no longer exists, as after a flush or the expiry"
            " of its `ttl`. They get no reply, so their producers must resend them.",
            dropped_count,
            extra={"fields": {"dropped_jobs": dropped_count}},
        )

    def _build_reply_command(self, results: Sequence[DeliveryResult]) -> RedisCommand:
        """Build the command that replies with `results`, and deduct their jobs from the lease."""
        replies: list[str] = []
        upload_indexes, download_indexes, download_replies = [], [], []
        for reply_index, result in enumerate(results, 1):
            reply = b64encode(_encode_json(result.reply))
            if result.is_upload:
                upload_indexes.append(reply_index)
            elif isinstance(result.reply, Chunk):
                download_indexes.append(reply_index)
                download_replies.append(reply)
                reply = b""
            replies.append(reply.decode())
        notifications = [
            (
                result.workspace,
                wake_up.operation,
                _encode_json(wake_up).decode(),
                reply_index if wake_up.operation == result.subject else 0,
            )
            for reply_index, result in enumerate(results, 1)
            for wake_up in result.wake_ups
        ]
        payload = msgspec.msgpack.encode((replies, notifications, upload_indexes, download_indexes))
        leased_job_count = self._leased_job_count
        self._leased_job_count -= len(results)
        return self._build_command(
            "send_replies",
            leased_job_count,
            self._claim_number,
            RESULT_TTL_SECONDS,
            job_codec.format_current_time(),
            payload,
            self._keys.channel_suffix,
            DOWNLOAD_TTL_SECONDS,
            *download_replies,
        )

    def _build_command(self, handler: _HandlerName, *arguments: int | str | bytes) -> RedisCommand:
        queue = self._keys.queue_name
        return "EVALSHA", _SCRIPT_SHA1, 0, queue, handler, *self._lease_arguments, *arguments

    def _execute_commands(self, *commands: RedisCommand) -> list[Any]:
        """Run `commands` and return their responses. Only an error from the script is raised."""
        with self._use_connection():
            self._connection.send(*commands)
            return self._receive_responses(*commands)

    def _receive_responses(self, *commands: RedisCommand) -> list[Any]:
        """Check the responses to the pending commands, then return those to `commands`."""
        pending_count = len(self._pending_commands)
        sent_commands, self._pending_commands = [*self._pending_commands, *commands], []
        responses = [self._connection.receive() for _ in sent_commands]
        for index, command in enumerate(sent_commands):
            if isinstance(responses[index], NoScriptError):  # A restart empties the script cache.
                self._connection.send(_convert_to_eval(command))
                responses[index] = self._connection.receive()
            if isinstance(responses[index], Exception) and command[0] == "EVALSHA":
                raise responses[index]
        if not all(responses[:pending_count]):
            log.warning(_LEASE_LOST_MESSAGE)
        return responses[pending_count:]

    @contextmanager
    def _use_connection(self) -> Iterator[None]:
        """Check the connection if it has been idle, and discard the prefetched batch on failure.

        After any failure the state of the lease is unknown, so the next claim starts a new one.
        """
        try:
            with self._connection:
                if self._idle_deadline.is_expired:
                    self._receive_responses()
                    self._connection.prepare_for_reuse()
                yield
            self._idle_deadline.reset()
        except BaseException:
            self._pending_commands, self._prefetched_batch = [], None
            raise


def publish_wake_ups(
    redis: Redis, queue: str, changes: Iterable[tuple[WorkspaceId, Sequence[WakeUp]]]
) -> None:
    """Publish the wake-ups of `changes` that no job of `queue` caused, or raise `RedisError`."""
    keys = RedisKeys.from_client(redis, queue)
    with redis.pipeline(transaction=False) as pipeline:
        for workspace_id, wake_ups in changes:
            for wake_up in wake_ups:
                for channel in (
                    keys.format_wake_up_channel(workspace_id),
                    keys.format_notification_channel(workspace_id, wake_up.operation),
                ):
                    pipeline.publish(channel, _encode_json(wake_up))
        if pipeline.command_stack:  # A demoted primary accepts PUBLISH, but has no subscribers.
            pipeline.delete(keys.write_probe_key)
        pipeline.execute()


def _convert_to_eval(evalsha_command: RedisCommand) -> RedisCommand:
    return "EVAL", _SCRIPT, *evalsha_command[2:]


def _build_job(data: bytes | list[Any], crash_count: int) -> Job:
    """Build a job from its `data`, or from the prefix, the size and the SHA-1 of its data."""
    if isinstance(data, bytes):
        return Job(data, crash_count)
    prefix, size, sha1_hex = data
    return Job(
        job_codec.reject_by_prefix(prefix, size, sha1_hex.decode(), crash_count), crash_count
    )
