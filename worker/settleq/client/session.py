"""Sending commands, and waiting for an admission until it is granted, ends or is cancelled."""

import json
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Any, TypeForm, cast

from msgspec import Struct
from msgspec.structs import replace

from settleq.broker.producer import DEADLINE_PLACEHOLDER, NotificationReceiver, Producer
from settleq.client.type_validation import validate_fields
from settleq.internal.batching import iter_batches
from settleq.internal.deadline import Deadline
from settleq.protocol import replies
from settleq.protocol.commands import Cancel, ChunkCommand, Command, Get, QueuedCommand
from settleq.protocol.decoding import decode_command, encode_command
from settleq.protocol.deliveries import InvalidDelivery, ValidatedCommand
from settleq.protocol.errors import (
    CorruptError,
    OutcomeUnknownError,
    RejectedError,
    SettleqError,
    SetupError,
    TimedOutError,
)
from settleq.protocol.replies import (
    OperationReply,
    OperationStatus,
    Reply,
    WakeUp,
    get_reply_status,
)

type Sendable = Command | Mapping[str, Any] | str | bytes

_MAX_IN_FLIGHT_COUNT = 2048
_MIN_REQUEST_TIMEOUT_SECONDS = 0.05
_CANCEL_OUTCOME_MESSAGES: frozendict[type[OperationReply], str] = frozendict(
    {
        replies.Refused: "was withdrawn, so it will never apply.",
        replies.Admitted: "was already granted. Its owner is asked to settle it with no effect.",
        replies.Settled: "had already been settled. `get` it to see its outcome.",
        replies.Paused: "was already granted.",
        replies.Unpaused: "had already ended.",
        replies.Moved: "had already moved the head.",
        replies.Waiting: "is still waiting.",
    }
)


class Session:
    """Request and reply over `producer`, with each command validated before it is sent."""

    cancel_timeout = 3.0
    """How long to wait for the reply to a cancellation, after a timeout or an interruption."""
    poll_interval = 2.0
    """How often a waiter reads its operation's status, in case a notification was lost."""

    def __init__(self, producer: Producer) -> None:
        self.producer = producer

    async def send(self, command: Sendable, timeout: float) -> Reply:
        """Send `command` and return its reply. Raises `RejectedError` if it does not decode."""
        text = _serialize_command(command)
        _validate_command(text)
        return (await self.producer.send_and_wait([text], timeout))[0]

    async def send_many(
        self, commands: Iterable[Sendable], timeout: float, *, validate: bool
    ) -> list[Reply]:
        """Send `commands` and return their replies in the same order.

        Workers may reorder the commands in flight, so they are sent in rounds that hold one
        command of each workspace. With `validate`, an invalid command raises `RejectedError`
        before any is sent.
        """
        send_rounds: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
        command_counts: Counter[str] = Counter()
        for index, command in enumerate(commands):
            try:
                text = _serialize_command(command)
                delivery = _validate_command(text) if validate else decode_command(text)
            except RejectedError as error:
                raise RejectedError(error.code, f"Command {index}: {error.message}") from None
            round_index = 0
            if isinstance(delivery, ValidatedCommand):
                round_index = command_counts[delivery.command.workspace]
                command_counts[delivery.command.workspace] += 1
            send_rounds[round_index].append((index, text))
        replies_by_index: dict[int, Reply] = {}
        for send_round in send_rounds.values():
            for batch in iter_batches(send_round, lambda item: len(item[1]), _MAX_IN_FLIGHT_COUNT):
                indexes, texts = zip(*batch, strict=True)
                batch_replies = await self.producer.send_and_wait(texts, timeout)
                replies_by_index.update(zip(indexes, batch_replies, strict=True))
        return [replies_by_index[index] for index in range(len(replies_by_index))]

    async def request[R](self, command: Command, timeout: float, reply_type: TypeForm[R]) -> R:
        """Send `command` and return its reply as `reply_type`. A rejection is raised."""
        return _require_reply(await self.send(command, timeout), reply_type)

    async def request_with_followup_read[R](
        self, command: Command, followup_read: Get, timeout: float, reply_type: TypeForm[R]
    ) -> tuple[R, Reply]:
        """Do `request`, and send `followup_read` in the same round trip.

        The read is nearly always applied second, but another worker can apply it first.
        """
        texts = [_validate_command(_serialize_command(command)).text, encode_command(followup_read)]
        reply, read_reply = await self.producer.send_and_wait(texts, timeout)
        return _require_reply(reply, reply_type), read_reply

    async def stream_requests[R](
        self, commands: Iterable[ChunkCommand], timeout: float, reply_type: TypeForm[R]
    ) -> AsyncGenerator[R]:
        """Do `request` for each of `commands` with a few in flight, and yield the replies in order.

        They differ only in their chunk, so only the first is validated before it is sent.
        """

        def iter_texts() -> Iterator[bytes]:
            for index, command in enumerate(commands):
                validate_fields(command)
                text = encode_command(command)
                yield text if index else _validate_command(text).text

        async with aclosing(self.producer.stream_commands(iter_texts(), timeout)) as stream:
            async for reply in stream:
                yield _require_reply(reply, reply_type)

    async def wait_for_status(
        self, command: QueuedCommand, timeout: float, statuses: Collection[OperationStatus]
    ) -> OperationReply:
        """Send `command`, and wait until its operation has one of `statuses`.

        After `timeout` seconds, or on an interruption, cancel the operation. A timeout raises
        `TimedOutError` if the cancellation came first, and otherwise returns the state it found.
        """
        deadline = Deadline(timeout)
        command = replace(command, deadline=DEADLINE_PLACEHOLDER)
        text = _validate_command(_serialize_command(command)).text
        await self.producer.check_connection()
        run_shielded = self.producer.transport.run_shielded
        try:
            reply = await self._send_and_poll(command, text, deadline, statuses)
        except OutcomeUnknownError:
            if not deadline.is_expired:
                raise  # A worker replied `poison`, which is not a timeout.
            reply = None
        except SettleqError, GeneratorExit:  # A coroutine that is being closed cannot await.
            raise
        except BaseException as interruption:
            await run_shielded(self._cancel_after_interruption(command, interruption))
            raise
        if reply is None:
            reply = await run_shielded(self._cancel_admission(command))
            if isinstance(reply, replies.Refused):
                raise TimedOutError(
                    f"Operation {command.operation} was not granted within {timeout:g} s, and"
                    f" {_CANCEL_OUTCOME_MESSAGES[replies.Refused]} To retry, use a new operation"
                    " id."
                )
        return reply

    async def _send_and_poll(
        self,
        command: QueuedCommand,
        command_text: bytes,
        deadline: Deadline,
        statuses: Collection[OperationStatus],
    ) -> OperationReply | None:
        """Return the first reply that has one of `statuses`, or None at `deadline`."""
        # The command expires just after the timeout, in case this client crashes before then.
        expiry = Deadline(deadline.remaining_seconds + self.cancel_timeout)

        async def request_status(text: bytes) -> Reply:
            timeout = max(deadline.remaining_seconds, _MIN_REQUEST_TIMEOUT_SECONDS)
            (reply,) = await self.producer.send_and_wait(
                [text], timeout, expiry=expiry if text is command_text else None
            )
            return _require_reply(reply, OperationReply | replies.Unknown)

        first_reply: Reply | None = None
        # The grant is often immediate, which saves the subscription.
        if "admitted" in statuses or "paused" in statuses:
            first_reply = await request_status(command_text)
            if get_reply_status(first_reply) in statuses:
                return _require_reply(first_reply, OperationReply)
        workspace_id, operation_id = command.workspace, command.operation
        get_text = encode_command(Get(workspace=workspace_id, operation=operation_id))
        async with self.producer.subscribe_to_operation(workspace_id, operation_id) as receive:
            reply = await request_status(get_text if first_reply else command_text)
            first_reply = first_reply or reply
            while get_reply_status(reply) not in statuses:
                if deadline.is_expired:
                    return None
                timeout = min(deadline.remaining_seconds, self.poll_interval)
                notified_reply = await _wait_for_notification(receive, statuses, timeout)
                reply = notified_reply or await request_status(
                    command_text if isinstance(reply, replies.Unknown) else get_text
                )
        return _require_reply(replace(reply, adopted=first_reply.adopted), OperationReply)

    async def _cancel_after_interruption(
        self, command: QueuedCommand, interruption: BaseException
    ) -> None:
        """Cancel the operation of `command`, and note the outcome on `interruption`."""
        try:
            outcome = _CANCEL_OUTCOME_MESSAGES[type(await self._cancel_admission(command))]
            interruption.add_note(f"Operation {command.operation} {outcome}")
        except SettleqError as error:
            interruption.add_note(str(error))

    async def _cancel_admission(self, command: QueuedCommand) -> OperationReply:
        cancel = Cancel(workspace=command.workspace, operation=command.operation)
        try:
            return await self.request(cancel, self.cancel_timeout, OperationReply)
        except OutcomeUnknownError as error:
            raise OutcomeUnknownError(
                f"Operation {command.operation} of workspace {command.workspace} could not be"
                f" cancelled. {error}"
            ) from None


async def _wait_for_notification(
    receive: NotificationReceiver, statuses: Collection[OperationStatus], timeout: float
) -> Reply | None:
    """Wait for a notification of one of `statuses`, and return the reply if it carries one."""
    deadline = Deadline(timeout)
    while remaining_seconds := deadline.remaining_seconds:
        notification = await receive(remaining_seconds)
        if isinstance(notification, WakeUp):
            if notification.status in statuses:
                break
        elif notification is not None and get_reply_status(notification) in statuses:
            return notification
    return None


def _serialize_command(command: Sendable) -> bytes:
    if isinstance(command, Struct):
        validate_fields(command)
    try:
        if isinstance(command, Mapping):
            command = json.dumps(dict(command), ensure_ascii=False, separators=(",", ":"))
        if isinstance(command, bytes):
            command = command.decode()
        return command.encode() if isinstance(command, str) else encode_command(command)
    except (TypeError, ValueError, RecursionError) as error:
        raise RejectedError(
            "malformed",
            f"`command` cannot be encoded as UTF-8 JSON ({type(error).__name__}). Correct it.",
        ) from None


def validate_command(command: Sendable) -> None:
    """Raise the `RejectedError` that sending `command` would raise before it reaches Redis."""
    _validate_command(_serialize_command(command))


def _validate_command(text: bytes) -> ValidatedCommand:
    delivery = decode_command(text)
    if isinstance(delivery, InvalidDelivery):
        raise RejectedError(delivery.code, delivery.message)
    return delivery


def _require_reply[R](reply: Any, reply_type: TypeForm[R]) -> R:
    """Return `reply` as `reply_type`, or raise the error that corresponds to it."""
    if isinstance(reply, replies.Rejected):
        if reply.code == "corrupt":
            raise CorruptError(reply.message)
        if reply.code == "poison":
            raise OutcomeUnknownError(reply.message)
        message = reply.message
        if reply.code == "malformed":  # This client has validated the command.
            message = f"A worker is an older version, and says: {message!r}. Upgrade the workers."
        raise RejectedError(reply.code, message, reply.dead_letter)
    if not isinstance(reply, cast(Any, reply_type)):
        raise SetupError(
            f"A worker sent the unexpected reply {type(reply).__name__}. Upgrade this client."
        )
    return cast(R, reply)
