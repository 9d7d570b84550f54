"""Sending a long-running owner's settlements: pipelined, and retried until a reply arrives."""

import threading
from collections.abc import Callable

from settleq.client.sync_client import Client
from settleq.internal.deadline import Deadline
from settleq.internal.retry import retry_call
from settleq.protocol.commands import Settle
from settleq.protocol.errors import OutcomeUnknownError
from settleq.protocol.replies import Admitted, Settled


class SettlementSender:
    """A sender that fetches the next holder's grant in the same round trip as each settlement.

    A settlement with no reply in `request_timeout` seconds may still be applied, so the same one is
    sent again until `stop` is set. Running the operation again could give another outcome, after a
    cancellation or its deadline, and one of the two settlements would become a dead letter.
    `on_retry` receives the message of each such timeout.
    """

    def __init__(
        self,
        client: Client,
        request_timeout: float,
        stop: threading.Event,
        *,
        on_retry: Callable[[str], None],
    ) -> None:
        self._client = client
        self._request_timeout = request_timeout
        self._stop = stop
        self._on_retry = on_retry
        self._next_grant: Admitted | None = None

    def send_settlement(self, settlement: Settle) -> Settled:
        """Sign and send `settlement`, and keep the next holder's grant for `pop_next_grant`.

        Raises `RejectedError` if the ledger rejects it, and `OutcomeUnknownError` if a worker
        replies `poison` or if it times out after `stop` is set.
        """
        deadline = Deadline(self._request_timeout)

        def handle_unknown_outcome(error: OutcomeUnknownError) -> None:
            # Before the deadline, this error is a `poison` reply and not a timeout.
            if self._stop.is_set() or not deadline.is_expired:
                raise error
            self._on_retry(str(error))
            deadline.reset()

        settled, self._next_grant = retry_call(
            lambda: self._client.settle_and_get_next(settlement, timeout=self._request_timeout),
            OutcomeUnknownError,
            on_error=handle_unknown_outcome,
        )
        return settled

    def pop_next_grant(self) -> Admitted | None:
        """Remove and return the grant that arrived with the last settlement's reply, if any."""
        grant, self._next_grant = self._next_grant, None
        return grant
