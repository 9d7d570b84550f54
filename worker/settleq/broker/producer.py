"""The producer's side of the queue: at-least-once delivery of commands, and their replies."""

import logging
import secrets
from base64 import b64decode
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgspec

from settleq.broker import job_codec
from settleq.broker.connection_pool import RedisCommand
from settleq.broker.keys import RedisKeys, load_script
from settleq.broker.transport import MessageReceiver, Transport
from settleq.internal.batching import iter_batches
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import OutcomeUnknownError, SetupError, UnavailableError
from settleq.protocol.replies import Reply, WakeUp

log = logging.getLogger(__name__)

DEADLINE_PLACEHOLDER = "9999-12-31T23:59:59.999999Z"
"""The `deadline` of a command that is sent with an `expiry`. Redis overwrites it."""

_ENQUEUE_SCRIPT = load_script("time", "enqueue_jobs")
_COLLECT_SCRIPT = load_script("collect_replies")
_JOB_LOST = 1
"""The state that `collect_replies.lua` returns for a job that Redis has dropped."""
_STREAM_WINDOW = 4
"""The number of a stream's commands in flight, and so the most that another command waits for."""
_POLL_TIMEOUT_SECONDS = 1.0
_WARNING_DELAY_SECONDS = 2.0
_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0

_decode_reply = msgspec.json.Decoder(Reply).decode
_decode_wake_up = msgspec.json.Decoder(WakeUp).decode

type NotificationReceiver = Callable[[float], Awaitable[WakeUp | Reply | None]]
"""A function that returns the next notification, or None after a timeout in seconds."""


class Producer:
    """A sender of commands to `queue` over `transport`."""

    def __init__(self, transport: Transport, queue: str) -> None:
        self.transport = transport
        self.keys = RedisKeys(queue, transport.database_number)
        self._has_connected = False
        self._has_warned = False

    async def check_connection(self) -> None:
        """Raise `UnavailableError` if Redis is unreachable and has never been reached.

        That is more likely a wrong setting than an outage, so it is not retried.
        """
        if not self._has_connected:
            await self.transport.execute(("PING",))
            self._has_connected = True

    async def send_and_wait(
        self, commands: Sequence[bytes], idle_timeout: float, *, expiry: Deadline | None = None
    ) -> list[Reply]:
        """Enqueue `commands` and return their replies in the same order.

        With `expiry`, each command must be compact JSON with `DEADLINE_PLACEHOLDER`. Redis replaces
        that with the time of `expiry` by its own clock, so this host's wall clock is never used.

        A command whose job Redis drops is enqueued again. Raises `OutcomeUnknownError` if no reply
        arrives for `idle_timeout` seconds, `SetupError` if a reply cannot be decoded, and
        `UnavailableError` as `check_connection` does.
        """
        await self.check_connection()
        return await self._wait_for_replies(commands, {}, Deadline(idle_timeout), expiry)

    async def stream_commands(
        self, commands: Iterable[bytes], timeout: float
    ) -> AsyncGenerator[Reply]:
        """Send `commands` with a few in flight at a time, and yield their replies in order.

        Workers may apply them in any order. Raises the errors of `send_and_wait`, with `timeout`
        for each reply.
        """

        async def wait_for_oldest_reply() -> Reply:
            job_id, command = window.popleft()
            deadline = Deadline(timeout)
            reply = await self._pop_reply(job_id, timeout)
            return reply or (await self._wait_for_replies([command], {job_id: 0}, deadline))[0]

        await self.check_connection()
        window: deque[tuple[str, bytes]] = deque()
        for command in commands:
            job_id = secrets.token_hex(16)
            window.append((job_id, command))
            with suppress(UnavailableError):  # The wait detects a lost job, and sends it again.
                job = job_id, job_codec.encode_job(command)
                await self.transport.execute(*self._build_enqueue_commands([job]))
            if len(window) == _STREAM_WINDOW:
                yield await wait_for_oldest_reply()
        while window:
            yield await wait_for_oldest_reply()

    @asynccontextmanager
    async def subscribe_to_operation(
        self, workspace_id: str, operation_id: str
    ) -> AsyncIterator[NotificationReceiver]:
        """Subscribe to the notifications of `operation_id` in `workspace_id`.

        During a Redis outage the receiver raises nothing: it sleeps, and returns None.
        """
        channel = self.keys.format_notification_channel(workspace_id, operation_id)
        receive_message: MessageReceiver | None = None

        async def receive_notification(timeout: float) -> WakeUp | Reply | None:
            nonlocal receive_message
            try:
                if receive_message is None:
                    subscription = self.transport.subscribe(channel)
                    receive_message = await exit_stack.enter_async_context(subscription)
                message = await receive_message(timeout) if timeout > 0 else None
                if message and not message.startswith(b"{"):
                    with suppress(SetupError):
                        return _parse_reply(message)
                return parse_wake_up(message) if message else None
            except UnavailableError:
                await self.transport.sleep(min(timeout, _POLL_TIMEOUT_SECONDS))
            return None

        async with AsyncExitStack() as exit_stack:
            await receive_notification(0)  # This only subscribes.
            yield receive_notification

    async def _wait_for_replies(
        self,
        commands: Sequence[bytes],
        in_flight_jobs: dict[str, int],
        deadline: Deadline,
        expiry: Deadline | None = None,
    ) -> list[Reply]:
        """Do `send_and_wait`, given the index in `commands` of each job id in `in_flight_jobs`.

        Those are none, or all of `commands` after an unsuccessful wait. A reply resets `deadline`.
        """
        replies: dict[int, Reply] = {}
        unsent_indexes = [] if in_flight_jobs else list(range(len(commands)))
        backoff_delay, is_idle = _INITIAL_BACKOFF_SECONDS, bool(in_flight_jobs)
        while True:
            new_jobs = {secrets.token_hex(16): index for index in unsent_indexes}
            in_flight_jobs |= new_jobs
            unsent_indexes, previous_reply_count = [], len(replies)
            job_ids, remaining_seconds = list(in_flight_jobs), deadline.remaining_seconds
            encoded_jobs = [
                (job_id, job_codec.encode_job(commands[index]))
                for job_id, index in new_jobs.items()
            ]
            redis_error = None
            try:
                job_states = await self._enqueue_and_collect(
                    encoded_jobs, job_ids, remaining_seconds, expiry, detect_lost_jobs=is_idle
                )
            except UnavailableError as error:
                job_states, redis_error = [], error  # The next round detects which jobs were lost.
            for job_id, state in zip(job_ids, job_states, strict=False):
                if state == _JOB_LOST:
                    unsent_indexes.append(in_flight_jobs.pop(job_id))
                elif isinstance(state, bytes):
                    replies[in_flight_jobs.pop(job_id)] = _parse_reply(state)
            if len(replies) == len(commands):
                return [replies[index] for index in range(len(commands))]

            is_idle = len(replies) == previous_reply_count
            if not is_idle:
                deadline.reset()
            await self._check_reply_timeout(deadline, redis_error)
            if redis_error or unsent_indexes:
                await self.transport.sleep(min(backoff_delay, remaining_seconds))
                backoff_delay = min(2 * backoff_delay, _MAX_BACKOFF_SECONDS)

    async def _enqueue_and_collect(
        self,
        new_jobs: list[tuple[str, bytes]],
        job_ids: list[str],
        timeout: float,
        expiry: Deadline | None,
        *,
        detect_lost_jobs: bool,
    ) -> list[bytes | int]:
        """Enqueue `new_jobs`, wait for the last of `job_ids`, and return the state of each id.

        This takes one round trip. `collect_replies.lua` defines the states.
        """
        queue = self.keys.queue_name
        commands = self._build_enqueue_commands(new_jobs, expiry)
        if detect_lost_jobs:  # On a demoted primary, a job would be in flight for ever.
            commands.append(("DEL", self.keys.write_probe_key))
        commands.append(self._build_wait_command(job_ids[-1], timeout))
        commands.append(("EVAL", _COLLECT_SCRIPT, 0, queue, int(detect_lost_jobs), *job_ids))
        job_states: list[bytes | int] = (await self.transport.execute(*commands))[-1]
        return job_states

    async def _pop_reply(self, job_id: str, timeout: float) -> Reply | None:
        """Wait once for the reply to `job_id`, and delete the job if there is one.

        For a large reply this is far cheaper than a script, in which Lua would copy and hash it.
        """
        keys, encoded_reply = self.keys, None
        with suppress(UnavailableError):
            match await self.transport.execute(self._build_wait_command(job_id, timeout)):
                case [[[_, [[_, [*_, b"return_value", encoded_reply]]]]]]:
                    await self.transport.execute(
                        ("DEL", keys.format_results_key(job_id), keys.format_job_key(job_id)),
                        ("ZREM", keys.finished_key, job_id),
                    )
        return _parse_reply(encoded_reply) if encoded_reply else None

    def _build_wait_command(self, job_id: str, timeout: float) -> RedisCommand:
        block_ms = max(1, int(1000 * min(timeout, _POLL_TIMEOUT_SECONDS)))
        return "XREAD", "BLOCK", block_ms, "STREAMS", self.keys.format_results_key(job_id), 0

    def _build_enqueue_commands(
        self, jobs: list[tuple[str, bytes]], expiry: Deadline | None = None
    ) -> list[RedisCommand]:
        return [
            (
                "EVAL",
                _ENQUEUE_SCRIPT,
                0,
                self.keys.queue_name,
                expiry.remaining_seconds if expiry else "",
                *(field for job in batch for field in job),
            )
            for batch in iter_batches(jobs, lambda job: len(job[1]))
        ]

    async def _check_reply_timeout(
        self, deadline: Deadline, redis_error: UnavailableError | None
    ) -> None:
        """Raise `OutcomeUnknownError` if `deadline` has expired. Before that, warn at most once."""
        is_expired = deadline.is_expired
        is_warning_due = not self._has_warned and deadline.elapsed_seconds >= _WARNING_DELAY_SECONDS
        if not (is_expired or is_warning_due):
            return
        cause = str(redis_error) if redis_error else await self._diagnose_missing_workers()
        if is_expired:
            cause = cause or "The workers have a backlog, or cannot reach their database."
            raise OutcomeUnknownError(
                f"No reply came in {deadline.timeout:.3g} s. {cause} The outcome is unknown: to"
                " determine it, send the same command again, or `get` its operation."
            )
        if cause:
            self._has_warned = True
            log.warning("Still waiting for a reply. %s", cause)

    async def _diagnose_missing_workers(self) -> str | None:
        """Return an explanation if Redis reports that the queue has no worker."""
        queue = self.keys.queue_name
        with suppress(UnavailableError):
            count_workers = "EVAL", load_script("count_workers"), 0, queue
            (worker_count,) = await self.transport.execute(count_workers)
            if not worker_count:
                return (
                    f"No worker is serving the queue {queue}. Start one with `settleq up` or"
                    " `settleq worker`."
                )
        return None


def _parse_reply(encoded_reply: bytes) -> Reply:
    try:
        reply: Reply = _decode_reply(b64decode(encoded_reply))
    except ValueError, msgspec.DecodeError:
        raise SetupError("A worker's reply cannot be decoded. Upgrade this client.") from None
    return reply


def parse_wake_up(message: bytes) -> WakeUp | None:
    """Decode `message`, or return None if it is malformed.

    Any Redis client can publish to a channel, and a wake-up is only a hint, so that is no error.
    """
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return _decode_wake_up(message)
    return None
