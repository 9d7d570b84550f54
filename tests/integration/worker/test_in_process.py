"""`settleq.apply`, which applies a command without a worker."""

import json

import pytest

import settleq
from tests.support.commands import build_admit, build_get, build_open
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _set_environment(_isolate_settings, deployment, monkeypatch):
    for name, value in deployment.environment.items():
        monkeypatch.setenv(name, value)


def apply_command(command):
    return settleq.apply(json.dumps(command))


def test_apply_commits_replies_and_publishes_wake_up(deployment):
    subscription = deployment.redis.pubsub()
    subscription.subscribe("settleq:wake:w")
    wait_until(subscription.get_message)
    assert apply_command(build_open())["status"] == "opened"
    reply = apply_command(build_admit("a"))
    assert deployment.ledger.send(build_admit("a")) == reply | {"adopted": True}
    wake_up = json.loads(wait_until(subscription.get_message)["data"])
    assert wake_up == {"operation": "a", "status": "admitted"}


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_apply_commits_and_rejects_when_redis_is_unreachable(deployment):
    deployment.redis_server.stop()
    apply_command(build_open())
    assert apply_command(build_admit("a"))["status"] == "admitted"
    assert settleq.apply('"\ud800"')["code"] == "malformed"
    assert len(deployment.ledger.list_dead_letters()) == 1
    with pytest.raises(TypeError, match="JSON string"):
        settleq.apply(build_get())
