"""Both ends of the read channel: a client sends requests, and the workspace's owner responds.

Requests wait in one Redis list for each workspace. A response goes to a list that is named after
the request's id.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from settleq.broker.connection import connect_redis, translate_redis_errors
from settleq.broker.connection_pool import RawConnectionPool
from settleq.broker.keys import RedisKeys
from settleq.broker.presence import fetch_presence, format_no_owner_message
from settleq.broker.producer import Producer
from settleq.internal.deadline import Deadline
from settleq.protocol.decoding import encode_command
from settleq.protocol.errors import SetupError, UnavailableError, WorkspaceError
from settleq.protocol.reads import MAX_READ_REQUEST_BYTES, ReadFailure, ReadRequest, ReadResponse
from settleq.protocol.values import WorkspaceId

_MIN_POLL_TIMEOUT_SECONDS = 0.01
"""Above zero, because `BLPOP` with a timeout of 0 blocks for ever."""
_MAX_POLL_TIMEOUT_SECONDS = 1.0
_REQUEST_TTL_SECONDS = 60
_RESPONSE_TTL_SECONDS = 60
_MAX_POP_COUNT = 64
_MAX_REASON_LENGTH = 200
_UNSUPPORTED_REQUEST = re.compile(r"unknown field `(\w+)`|Invalid value '(\w+)' - at `\$\.type`")
"""How an owner of any version rejects a field or a type of request that it does not know."""

_encode_json = msgspec.json.Encoder().encode


async def send_read_request(
    producer: Producer,
    workspace: str,
    request: ReadRequest,
    timeout: float,
    on_poll_timeout: Callable[[], Awaitable[None]],
) -> ReadResponse:
    """Send `request` to the owner of `workspace`, and wait up to `timeout` seconds for a response.

    A read has no effect, so it is sent again after each poll that brings no response.
    `on_poll_timeout` is awaited first, and may raise to end the wait.

    Raises `WorkspaceError` if `request` is too large, `UnavailableError` after `timeout`, and
    `SetupError` if the client or the owner is too old for the other.
    """
    await producer.check_connection()
    data = encode_command(request)
    if len(data) > MAX_READ_REQUEST_BYTES:
        raise WorkspaceError(
            "too_large",
            f"The read request is {len(data)} bytes, over the limit of {MAX_READ_REQUEST_BYTES}."
            " Shorten its path or pattern.",
        )
    requests_key = producer.keys.format_read_requests_key(workspace)
    response_key = producer.keys.format_read_response_key(request.id)
    deadline = Deadline(timeout)
    while True:
        poll_timeout = max(
            _MIN_POLL_TIMEOUT_SECONDS, min(_MAX_POLL_TIMEOUT_SECONDS, deadline.remaining_seconds)
        )
        try:
            *_, key_and_response, _ = await producer.transport.execute(
                ("RPUSH", requests_key, data),
                ("EXPIRE", requests_key, _REQUEST_TTL_SECONDS),
                ("BLPOP", response_key, poll_timeout),
                ("LREM", requests_key, 1, data),
            )
            if key_and_response:
                response = _parse_response(key_and_response[1])
                if isinstance(response, ReadFailure) and response.code == "outage":
                    # The owner's timeout is shorter than this caller's, so retry.
                    raise UnavailableError(response.message)
                return response
            await on_poll_timeout()
            if deadline.is_expired:
                raise await _build_timeout_error(producer, workspace, timeout)
        except UnavailableError:
            if deadline.is_expired:
                raise
            await producer.transport.sleep(poll_timeout / 4)


def _parse_response(data: bytes) -> ReadResponse:
    try:
        response: ReadResponse = msgspec.json.decode(data, type=ReadResponse)
    except ValueError, msgspec.DecodeError:
        raise SetupError("The owner's response cannot be decoded. Upgrade this client.") from None
    if (
        isinstance(response, ReadFailure)
        and response.code == "malformed"
        and (match := _UNSUPPORTED_REQUEST.search(response.message))
    ):
        raise SetupError(
            f"The workspace's owner is an older version, which has no `{match[1] or match[2]}` in"
            " its read protocol. Ask its operator to upgrade and restart it."
        )
    return response


async def _build_timeout_error(
    producer: Producer, workspace: str, timeout: float
) -> UnavailableError:
    has_owner = await fetch_presence(producer, workspace) is not None
    cause = "The owner is busy. Try again." if has_owner else format_no_owner_message(workspace)
    return UnavailableError(f"No response arrived within `timeout` ({timeout:.3g} s). {cause}")


class _PartialRequest(msgspec.Struct):
    """The one field of an invalid request that is needed to respond to it."""

    id: str


class ReadRequestConsumer:
    """The owner's end of one workspace's read channel.

    Every method but `close` raises `UnavailableError` if Redis fails.
    """

    def __init__(self, redis_url: str, queue: str, workspace_id: WorkspaceId) -> None:
        self._pool = RawConnectionPool(connect_redis(redis_url))
        self._keys = RedisKeys(queue)
        self._requests_key = self._keys.format_read_requests_key(workspace_id)

    def receive_requests(self, timeout: float) -> list[ReadRequest]:
        """Wait up to `timeout` seconds for a request, and return a batch of the valid ones.

        An invalid request gets a `malformed` response if it has an id, and is dropped otherwise.
        """
        with translate_redis_errors():
            key_and_first, remaining = self._pool.execute(
                ("BLPOP", self._requests_key, timeout),
                ("LPOP", self._requests_key, _MAX_POP_COUNT),
            )
        payloads = [*(key_and_first or ())[1:], *(remaining or ())]
        return [request for data in payloads if (request := self._parse_or_reject(data))]

    def send_response(self, request_id: str, response: ReadResponse) -> None:
        """Deliver `response` to the request `request_id`, replacing any unread response."""
        key = self._keys.format_read_response_key(request_id)
        with translate_redis_errors():
            self._pool.execute(
                ("MULTI",),
                ("DEL", key),
                ("RPUSH", key, _encode_json(response)),
                ("EXPIRE", key, _RESPONSE_TTL_SECONDS),
                ("EXEC",),
            )

    def close(self) -> None:
        self._pool.close()

    def _parse_or_reject(self, data: bytes) -> ReadRequest | None:
        if len(data) > MAX_READ_REQUEST_BYTES:
            return None
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            try:
                request: ReadRequest = msgspec.json.decode(data, type=ReadRequest)
                return request
            except msgspec.ValidationError as error:
                reason = str(error)[:_MAX_REASON_LENGTH]
                failure = ReadFailure("malformed", f"{reason}. Correct that field.")
                self.send_response(msgspec.json.decode(data, type=_PartialRequest).id, failure)
        return None
