"""The retry policy of `SettlementSender`, against a stub client."""

import threading
import time

import pytest

from settleq import OutcomeUnknownError
from settleq.owner.settlement import SettlementSender

SETTLEMENT, SETTLED, NEXT_GRANT = object(), object(), object()
SHORT_TIMEOUT_SECONDS = 0.001


class StubClient:
    """A client whose first `failure_count` settlements raise after `failure_delay` seconds."""

    def __init__(self, failure_count, failure_delay):
        self.settlements = []
        self._failure_count = failure_count
        self._failure_delay = failure_delay

    def settle_and_get_next(self, settlement, *, timeout):
        self.settlements.append(settlement)
        if len(self.settlements) <= self._failure_count:
            time.sleep(self._failure_delay)
            raise OutcomeUnknownError("no reply")
        return SETTLED, NEXT_GRANT


def test_sender_resends_same_settlement_when_request_times_out():
    client, retry_messages = StubClient(2, SHORT_TIMEOUT_SECONDS), []
    sender = SettlementSender(
        client, SHORT_TIMEOUT_SECONDS, threading.Event(), on_retry=retry_messages.append
    )
    assert sender.send_settlement(SETTLEMENT) is SETTLED
    assert client.settlements == [SETTLEMENT] * 3
    assert retry_messages == ["no reply"] * 2
    assert sender.pop_next_grant() is NEXT_GRANT
    assert sender.pop_next_grant() is None


def test_sender_does_not_retry_when_error_precedes_timeout():
    sender = SettlementSender(StubClient(1, 0), 60, threading.Event(), on_retry=pytest.fail)
    with pytest.raises(OutcomeUnknownError):
        sender.send_settlement(SETTLEMENT)


def test_sender_does_not_retry_when_stop_is_set():
    client, stop = StubClient(1, SHORT_TIMEOUT_SECONDS), threading.Event()
    stop.set()
    sender = SettlementSender(client, SHORT_TIMEOUT_SECONDS, stop, on_retry=pytest.fail)
    with pytest.raises(OutcomeUnknownError):
        sender.send_settlement(SETTLEMENT)
