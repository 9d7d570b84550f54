import signal

import pytest

from settleq.protocol.errors import RefusedError, RejectedError, SetupError, TimedOutError
from tests.support.commands import build_get, build_open
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("dialect", ["sqlite"])


@pytest.fixture
def client(deployment):
    deployment.ledger.send(build_open())
    with deployment.create_client() as client:
        yield client


def get_workspace_state(deployment):
    """Return whether the workspace is reserved, its waiter count and its revision."""
    current = deployment.ledger.send(build_get())
    return bool(current["reserved_by"]), current["waiting"], current["head"]["revision"]


def test_pause_leaves_holder_and_wait_queue_unchanged_when_abandoned(deployment, client):
    deployment.start_worker()
    for token in ("x" * 257, "\ud800"):
        with pytest.raises(RejectedError, match="token"):
            client.pause("w", token=token)
    assert client.pause("w", token="mine") == client.pause("w", token="mine") == "mine"
    with pytest.raises(SetupError):
        client.pause("w", token="mine", timeout=-1)
    with pytest.raises(TimedOutError):
        client.pause("w", timeout=0.2)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        waiter = deployment.spawn("-m", "settleq", "pause", "w")
        wait_until(lambda: get_workspace_state(deployment) == (True, 1, 1))
        waiter.send_signal(signal_number)
        assert waiter.wait(60) == 130
        assert "withdrawn" in waiter.log.read_text()
        assert get_workspace_state(deployment) == (True, 0, 1)

    waiter = deployment.spawn("-m", "settleq", "pause", "w")
    wait_until(lambda: get_workspace_state(deployment) == (True, 1, 1))
    waiter.send_signal(signal.SIGSTOP)  # The grant then precedes its cancellation.
    client.unpause("w", "mine")
    assert get_workspace_state(deployment) == (True, 0, 1)
    waiter.terminate()
    waiter.send_signal(signal.SIGCONT)
    assert waiter.wait(60) == 130
    assert get_workspace_state(deployment) == (False, 0, 1)
    with pytest.raises(RefusedError, match="has ended"):
        client.pause("w", token="mine")
    assert deployment.ledger.list_dead_letters() == []


def test_pause_is_released_later_when_interrupted_without_worker(deployment, client, monkeypatch):
    async def send_and_interrupt(admission, text, *_):
        deployment.ledger.send(text)
        raise KeyboardInterrupt

    monkeypatch.setattr(client.session, "_send_and_poll", send_and_interrupt)
    client.session.cancel_timeout = 0.1
    with pytest.raises(KeyboardInterrupt) as raised:
        client.pause("w", token="mine")
    assert "its token is mine" in raised.value.__notes__[-1]
    assert get_workspace_state(deployment) == (True, 0, 1)
    deployment.start_worker()
    wait_until(lambda: get_workspace_state(deployment) == (False, 0, 1))
