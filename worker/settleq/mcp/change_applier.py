"""Applying an agent's changes exactly once, although its calls usually carry no operation id.

A call's id is derived from the call and from the episode's previous changes of its paths, so that a
retry, even through a restarted server, derives the same id. An id that was withdrawn can never
apply, so the retry continues with the next id of a fixed sequence.
"""

from typing import NamedTuple

import anyio
from msgspec.structs import replace

from settleq.client.changes import Change, build_change, find_recorded_tool
from settleq.client.workspace import AsyncWorkspace
from settleq.internal.deadline import Deadline
from settleq.mcp.change_history import ChangeHistory
from settleq.mcp.episode import ServerEpisode
from settleq.mcp.hints import NotSentError
from settleq.mcp.recent_calls import Call, RecentCalls
from settleq.protocol import replies
from settleq.protocol.canonical_json import compute_digest, encode_canonical
from settleq.protocol.errors import (
    NoEffectError,
    OutcomeUnknownError,
    RefusedError,
    RejectedError,
)
from settleq.protocol.generated_ids import GENERATED_ID_PREFIX
from settleq.protocol.tools import Tool, get_tool_paths
from settleq.protocol.values import OperationId

_MIN_TIMEOUT_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.005
_MAX_POLL_INTERVAL_SECONDS = 0.5
_WITHDRAWAL_CODES = frozenset(["cancelled", "expired", "evidence_unavailable", "recovered"])
"""The failures of a granted operation that are not an outcome of its tool."""

type _RecordedState = replies.OperationReply | replies.Unknown


class ChangeApplier:
    """Applies changes to `workspace` in `episode`, one at a time, in the order of the calls."""

    def __init__(
        self, workspace: AsyncWorkspace, episode: ServerEpisode, recent_calls: RecentCalls
    ) -> None:
        self._workspace = workspace
        self._episode = episode
        self._recent_calls = recent_calls
        self._history = ChangeHistory(workspace, episode)
        self._tool_digests: dict[OperationId, str | None] = {}
        self._lock = anyio.Lock(fast_acquire=True)

    async def apply(self, tool: Tool, message: str, operation_id: str) -> Change:
        """Apply `tool` with the commit `message`, or adopt the change that this call retries.

        `operation_id` is empty unless the agent chose one. It raises like `AsyncWorkspace`.
        """
        deadline = Deadline(self._workspace.client.resolve_timeout(None))
        request = _Request(tool, _compute_tool_digest(tool), message, deadline)
        if operation_id:
            async with self._lock:
                return await self._apply_under_id(request, OperationId(operation_id), Call())
        call = self._recent_calls.begin_call(request.tool_digest)
        async with self._lock:
            change = await self._apply_or_adopt(request, call)
        call.is_answered = True
        return change

    async def _apply_or_adopt(self, request: _Request, call: Call) -> Change:
        # An operation that a cancelled call left with the owner may still be accepted.
        while pending_ids := await self._history.refresh(request.timeout):
            try:
                await self._wait_until_ended(pending_ids[0], request)
            except OutcomeUnknownError as error:
                if await self._load_tool_digest(pending_ids[0], request) == request.tool_digest:
                    raise
                raise NotSentError(str(error)) from None
        latest_ids = self._history.list_latest(get_tool_paths(request.tool))
        candidate_ids = [call.operation_id] if call.operation_id else []
        if len(latest_ids) == 1:  # It is the latest change of every path that has one.
            candidate_ids += latest_ids
        for operation_id in candidate_ids:
            if await self._load_tool_digest(operation_id, request) == request.tool_digest:
                state = await self._wait_until_ended(operation_id, request)
                if isinstance(state, replies.Settled) and state.committed_successor:
                    call.operation_id = operation_id
                    return _adopt_change(operation_id, state)
        first_id = _derive_id(self._episode.ids[0], request.tool_digest, *latest_ids)
        return await self._apply_under_id(request, first_id, call, is_derived=True)

    async def _apply_under_id(
        self, request: _Request, first_id: OperationId, call: Call, *, is_derived: bool = False
    ) -> Change:
        """Apply `request` under `first_id`, or under the first of its successors that can apply.

        If `is_derived`, the agent did not ask for an earlier outcome, so one with no effect is
        skipped too.
        """
        operation_id = first_id
        while True:
            state = await self._wait_until_ended(operation_id, request, verify_input=not is_derived)
            call.operation_id = operation_id
            self._tool_digests[operation_id] = request.tool_digest
            if isinstance(state, replies.Unknown):
                if change := await self._send(request, operation_id):
                    return change
            elif isinstance(state, replies.Settled):
                try:
                    change = _adopt_change(operation_id, state)
                except NoEffectError as error:
                    if not is_derived and error.code not in _WITHDRAWAL_CODES:
                        raise
                else:
                    if change.changed or not is_derived:
                        return change
            operation_id = _derive_id(operation_id)

    async def _send(self, request: _Request, operation_id: OperationId) -> Change | None:
        """Apply `request`, or return None if its episode was closed and a new one is now open."""
        try:
            return await self._workspace.apply_tool(
                request.tool,
                {
                    "operation": operation_id,
                    "message": request.message or None,
                    "timeout": request.timeout,
                },
            )
        except RefusedError as error:
            if error.code != "episode_closed":
                raise
        await self._episode.activate()
        return None

    async def _load_tool_digest(self, operation_id: OperationId, request: _Request) -> str | None:
        if operation_id not in self._tool_digests:
            state = await self._workspace.client.get(
                self._workspace.name, operation_id, input=True, timeout=request.timeout
            )
            tool = find_recorded_tool(state)
            self._tool_digests[operation_id] = _compute_tool_digest(tool) if tool else None
        return self._tool_digests[operation_id]

    async def _wait_until_ended(
        self, operation_id: OperationId, request: _Request, *, verify_input: bool = False
    ) -> _RecordedState:
        """Return the state of `operation_id` once it is neither waiting nor admitted."""
        workspace, interval = self._workspace, _POLL_INTERVAL_SECONDS
        while True:
            state = await workspace.client.get(
                workspace.name, operation_id, input=verify_input, timeout=request.timeout
            )
            if verify_input:
                self._validate_same_call(operation_id, state, request.tool)
            if not isinstance(state, replies.Waiting | replies.Admitted):
                return state
            if request.deadline.is_expired:
                raise OutcomeUnknownError(
                    f"The earlier operation {operation_id} has not ended."
                    f" {await workspace.diagnose_timeout()}"
                )
            await anyio.sleep(interval)
            interval = min(2 * interval, _MAX_POLL_INTERVAL_SECONDS)

    def _validate_same_call(
        self, operation_id: OperationId, state: _RecordedState, tool: Tool
    ) -> None:
        """Raise `RejectedError` if `operation_id` is recorded for anything but `tool`."""
        if isinstance(state, replies.Unknown | replies.Refused):
            return
        if state.input is None:  # It was erased, or the operation is not an admission.
            is_same = isinstance(state, replies.Settled) and state.paths == get_tool_paths(tool)
        else:
            is_same_actor = state.input.get("actor") == self._workspace.actor
            is_same = is_same_actor and find_recorded_tool(state) == tool
        if not is_same:
            raise RejectedError(
                "conflict",
                f"`operation` {operation_id} already names another change, so this call did"
                " nothing. Pass a new `operation`, or omit it.",
            )


class _Request(NamedTuple):
    tool: Tool
    tool_digest: str
    message: str
    deadline: Deadline

    @property
    def timeout(self) -> float:
        return max(round(self.deadline.remaining_seconds), _MIN_TIMEOUT_SECONDS)


def _compute_tool_digest(tool: Tool) -> str:
    return compute_digest(encode_canonical([type(tool).__name__, tool]))


def _derive_id(*parts: str) -> OperationId:
    return OperationId(GENERATED_ID_PREFIX + compute_digest(encode_canonical(parts))[:32])


def _adopt_change(operation_id: OperationId, settled: replies.Settled) -> Change:
    return build_change(operation_id, replace(settled, adopted=True))
