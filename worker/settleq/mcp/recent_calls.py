"""The recent changing calls, and whether the client received the reply to each."""

from contextvars import ContextVar
from dataclasses import dataclass

from settleq.protocol.values import OperationId

_MAX_CALL_COUNT = 4096

current_request_id: ContextVar[str] = ContextVar("current_request_id")
"""The JSON-RPC id of the request that this task handles."""


@dataclass
class Call:
    """One intended change, which the client's retries share."""

    operation_id: OperationId | None = None
    """The latest operation that was sent or adopted for it."""
    is_answered: bool = False


class RecentCalls:
    """Recognises a retry even if parallel calls have since changed the same path."""

    def __init__(self) -> None:
        self._calls_by_digest: dict[str, Call] = {}
        self._calls_by_request_id: dict[str, Call] = {}

    def begin_call(self, tool_digest: str) -> Call:
        """Return the unanswered call with `tool_digest` that this request retries, or a new one."""
        call = self._calls_by_digest.pop(tool_digest, None)
        if call is None or call.is_answered:
            call = Call()
        for calls, key in (
            (self._calls_by_digest, tool_digest),
            (self._calls_by_request_id, current_request_id.get()),
        ):
            calls[key] = call
            if len(calls) > _MAX_CALL_COUNT:
                del calls[next(iter(calls))]
        return call

    def mark_cancelled(self, request_id: str) -> None:
        """Record that the client ignores the reply to `request_id`, which may have been sent."""
        if call := self._calls_by_request_id.get(request_id):
            call.is_answered = False
