"""An admitted operation as a single-use handle: it runs once, and is invalid afterwards.

    open ─▶ running ─▶ settled ─▶ closed
               └─▶ unsettled

A run holds a lease, so another handle of the same operation waits for its outcome. If the run dies
or ends unsettled, the operation runs again, and only one settlement wins. So a transform stages its
effect under `work.admitted.dispatch`, and its owner publishes only the commit that the settlement
names.
"""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, Literal, Self

import msgspec

from settleq.broker.run_lease import RunLease
from settleq.client.sync_client import Client
from settleq.client.type_validation import validate_arguments
from settleq.client.uploads import iter_upload
from settleq.internal.deadline import Deadline
from settleq.internal.retry import retry_call
from settleq.owner.settlement import SettlementSender
from settleq.owner.work import Candidate as Candidate
from settleq.owner.work import Unchanged as Unchanged
from settleq.owner.work import Work as Work
from settleq.protocol import results
from settleq.protocol.canonical_json import encode_canonical
from settleq.protocol.commands import (
    ADMIT_TYPES,
    Admit,
    AdmitStored,
    FailedNoEffect,
    NoChange,
    Outcome,
    Reference,
    Settle,
    Successor,
)
from settleq.protocol.errors import (
    ArgumentError,
    NoEffectError,
    OperationStateError,
    RefusedError,
    RejectedError,
    SettleqError,
    UnavailableError,
    UnsettledError,
    WorkspaceError,
)
from settleq.protocol.replies import Admitted, Refused, Settled, get_reply_status
from settleq.protocol.tools import Tool
from settleq.protocol.values import Head, OperationId, WorkspaceId

type LifecycleState = Literal["open", "running", "settled", "closed", "unsettled"]
type Transform = Callable[[Work], Candidate | Unchanged]

_INTERRUPT_RELEASE_TIMEOUT_SECONDS = 3
_LEASE_POLL_INTERVAL_SECONDS = 0.02


class Operation:
    """The handle of the admitted `operation` in `workspace`. `client` must have the owner's key.

    The keyword arguments are for the Git owner, which runs operations back to back: `sender` sends
    the settlement in place of `client`, and `admitted` is the grant, if it is already known. That
    owner holds its repository's lock, so with `sender` no lease is taken.

    An argument of the wrong type raises `ArgumentError`.
    """

    @validate_arguments
    def __init__(
        self,
        client: Client,
        workspace: str,
        operation: str,
        *,
        sender: SettlementSender | None = None,
        admitted: Admitted | None = None,
    ) -> None:
        self.workspace = workspace
        self.id = operation
        self.state: LifecycleState = "open"
        self.won = False
        """Whether the settlement names the candidate of this run."""
        self._client = client
        self._sender = sender
        self._prefetched_grant = admitted
        self._lock = threading.Lock()

    @classmethod
    def admit(
        cls,
        client: Client,
        workspace: str,
        operation: str,
        tool: Tool | Reference,
        *,
        base: Head | None = None,
        actor: str | None = None,
        message: str | None = None,
        max_result_bytes: int | None = None,
        timeout: float | None = None,
    ) -> Self:
        """Admit `operation`, wait for the reservation, and return its handle.

        The parameters and exceptions are those of `Client.admit`, and a refusal raises
        `RefusedError`. If the wait is interrupted just as it is granted, the grant is released.
        While the operation is running elsewhere, a timeout or an interruption changes nothing.
        """
        handle = cls(client, workspace, operation)
        if handle._is_running_elsewhere(timeout):
            # `Client.admit` would cancel on a timeout. This only checks that the request is equal.
            fields: dict[str, Any] = {
                "workspace": workspace,
                "operation": operation,
                "base": base,
                "max_result_bytes": max_result_bytes,
            }
            command = (
                AdmitStored(**fields, stored=tool)
                if isinstance(tool, Reference)
                else Admit(
                    **fields, tool=type(tool).__name__, args=tool, actor=actor, message=message
                )
            )
            if isinstance(client.send(command, timeout=timeout), Admitted | Settled):
                return handle
        try:
            reply = client.admit(
                workspace,
                operation,
                tool,
                base=base,
                actor=actor,
                message=message,
                max_result_bytes=max_result_bytes,
                timeout=timeout,
            )
        except SettleqError:
            raise
        except BaseException:
            with suppress(SettleqError):
                handle._release_reservation(_INTERRUPT_RELEASE_TIMEOUT_SECONDS)
            raise
        if isinstance(reply, Refused):
            raise RefusedError(reply.code, reply.message)
        return handle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, transform: Transform) -> Settled:
        """Call `transform`, settle its outcome, and return the settlement.

        If the operation is already settled, `transform` is not called. While it is running
        elsewhere, this waits, and calls `transform` only if that run dies or ends unsettled.

        A `NoEffectError` from `transform` settles the operation as a failure. Any other exception,
        an invalid return value or a rejected settlement raises `UnsettledError`, and the
        reservation stays held. Raises `OperationStateError` if this handle was already used or the
        operation is not admitted.
        """
        if not callable(transform):
            raise ArgumentError(
                f"`transform` must be callable, got {type(transform).__name__}.",
                parameter="transform",
            )
        self._transition_from_open("running")
        try:
            if self._sender is None:
                settled = self._run_under_lease(transform)
            else:
                settled = self._run_and_settle(transform)
        except BaseException:
            self.state = "unsettled"
            raise
        self.state = "settled"
        return settled

    def close(self) -> None:
        """Release the reservation with no effect if the operation never ran.

        An operation that is unsettled, or is running elsewhere, keeps its reservation.
        """
        if self.state == "open":
            self._transition_from_open("closed")
            self._release_reservation()
        elif self.state == "settled":
            self.state = "closed"

    def _transition_from_open(self, new_state: LifecycleState) -> None:
        with self._lock:
            if self.state != "open":
                raise OperationStateError(
                    f"Operation {self.id} is {self.state}, and runs only once. Admit a new one."
                )
            self.state = new_state

    def _create_lease(self) -> RunLease:
        redis_url = self._client.redis_url
        return RunLease(self._client.session.producer, redis_url, self.workspace, self.id)

    def _is_running_elsewhere(self, timeout: float | None) -> bool:
        try:
            return self._create_lease().is_held()
        except UnavailableError:  # Unlike the lease, a request waits for the end of an outage.
            return isinstance(self._client.get(self.workspace, self.id, timeout=timeout), Admitted)

    def _run_under_lease(self, transform: Transform) -> Settled:
        with closing(self._create_lease()) as lease:
            poll_deadline = Deadline(self._client.session.poll_interval)
            while not self._try_acquire_lease(lease):
                # A recovery can settle the operation under a run that hangs.
                if poll_deadline.is_expired:
                    if isinstance(reply := self._client.get(self.workspace, self.id), Settled):
                        return reply
                    poll_deadline.reset()
                time.sleep(_LEASE_POLL_INTERVAL_SECONDS)
            return self._run_and_settle(transform)

    def _try_acquire_lease(self, lease: RunLease) -> bool:
        """Call `lease.try_acquire`, and retry during an outage for up to the client's timeout."""
        deadline = Deadline(self._client.timeout)

        def raise_if_expired(error: UnavailableError) -> None:
            if deadline.is_expired:
                raise error

        return retry_call(
            lease.try_acquire,
            UnavailableError,
            on_error=raise_if_expired,
            interval=_LEASE_POLL_INTERVAL_SECONDS,
        )

    def _run_and_settle(self, transform: Transform) -> Settled:
        reply = self._prefetched_grant or self._client.get(self.workspace, self.id, input=True)
        if isinstance(reply, Settled):
            return reply
        if not isinstance(reply, Admitted):
            raise OperationStateError(
                f"Operation {self.id} is {get_reply_status(reply)}. Only an admitted operation can"
                " run."
            )
        try:
            admission = _parse_runnable_admission(reply)
            download = partial(iter_upload, self._client, admission.workspace, admission.operation)
            work = Work(admission, reply, download)
            outcome, result = self._run_transform(transform, work)
        except NoEffectError as error:
            outcome, result = FailedNoEffect(), results.build_failure_result(error)
        return self._settle_outcome(reply, outcome, result)

    def _run_transform(self, transform: Transform, work: Work) -> tuple[Outcome, object]:
        """Call `transform`, join its tasks, and return the outcome and a copy of the result."""
        admitted, max_result_bytes = work.admitted, work.max_result_bytes
        try:
            try:
                effect = transform(work)
            except BaseException as error:
                work._join_tasks(transform_had_no_effect=isinstance(error, NoEffectError))
                raise
            work._join_tasks(transform_had_no_effect=False)
            if not isinstance(effect, Candidate | Unchanged):
                raise UnsettledError(
                    f"`transform` returned {type(effect).__name__}, expected Candidate or"
                    " Unchanged."
                )
            result = results.copy_result(effect.result)
            results.validate_result_size(len(encode_canonical(result)), max_result_bytes)
            if isinstance(effect, Candidate):
                return admitted.successor(effect.commit, effect.tree), result
            return NoChange(), result
        except NoEffectError:
            raise
        except Exception as error:
            raise self._build_unsettled_error(error) from error

    def _settle_outcome(
        self, admitted: Admitted, outcome: Outcome, result: object, timeout: float | None = None
    ) -> Settled:
        """Settle `outcome`, and return the settlement that the ledger accepted, whoever sent it."""
        try:
            settled = self._send_settlement(admitted, outcome, result, timeout)
        except RejectedError as error:
            reply = self._client.get(self.workspace, self.id) if error.code == "conflict" else None
            if not isinstance(reply, Settled):
                raise self._build_unsettled_error(error) from error
            settled = reply  # A concurrent run or a recovery settled it first.
        new_head = settled.committed_successor
        self.won = (
            new_head is not None
            and isinstance(outcome, Successor)
            and new_head.commit == outcome.commit
        )
        return settled

    def _send_settlement(
        self, admitted: Admitted, outcome: Outcome, result: object, timeout: float | None
    ) -> Settled:
        if self._sender is None:
            return self._client.settle(
                self.workspace, self.id, admitted.dispatch, outcome, result, timeout=timeout
            )
        return self._sender.send_settlement(
            Settle(
                workspace=WorkspaceId(self.workspace),
                operation=OperationId(self.id),
                dispatch=admitted.dispatch,
                outcome=outcome,
                result=result,
                proof="",
            )
        )

    def _release_reservation(self, timeout: float | None = None) -> None:
        """Settle the operation as cancelled, if it holds the reservation and nothing runs it."""
        reply = self._client.get(self.workspace, self.id, timeout=timeout)
        if isinstance(reply, Admitted):
            with closing(self._create_lease()) as lease:
                if lease.try_acquire():
                    result = results.build_failure_result(_build_cancelled_error())
                    self._settle_outcome(reply, FailedNoEffect(), result, timeout)

    def _build_unsettled_error(self, cause: Exception) -> UnsettledError:
        # The text of an arbitrary exception may contain a secret, so only its type is shown.
        reason = (
            str(cause) if isinstance(cause, SettleqError) else f"{type(cause).__name__} was raised."
        )
        return UnsettledError(
            f"Operation {self.id} is not settled, and keeps workspace {self.workspace} reserved:"
            f" {reason} Run it again as a new `Operation` with the same id, or determine its effect"
            " and use `settleq recover`."
        )


def _parse_runnable_admission(admitted: Admitted) -> Admit:
    """Return the command recorded in `admitted`, or raise `NoEffectError` if it must not run."""
    if admitted.cancel_requested:
        raise _build_cancelled_error()
    if admitted.unavailable or admitted.erased:
        raise WorkspaceError(
            "evidence_unavailable",
            "This operation's input is unavailable in the ledger. Send it again under a new id.",
        )
    if (tool_name := admitted.input["tool"]) not in ADMIT_TYPES:
        raise WorkspaceError("owner_failed", f"The owner has no tool {tool_name}. Upgrade it.")
    admission = msgspec.convert(admitted.input, ADMIT_TYPES[tool_name])
    if admitted.deadline_passed:
        raise WorkspaceError(
            "expired",
            f"`deadline` {admission.deadline} passed before the operation ran. Use a new id.",
        )
    return admission


def _build_cancelled_error() -> NoEffectError:
    return WorkspaceError("cancelled", "The operation was cancelled before it ran. Use a new id.")
