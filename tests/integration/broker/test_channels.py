"""The separation of deployments that share a Redis server, and so its channels."""

import json
from contextlib import closing
from itertools import takewhile

import pytest

import settleq
from settleq.broker.keys import RedisKeys
from settleq.broker.notifications import WakeUpSubscriber
from tests.support.commands import KEYS, build_admit, build_open
from tests.support.waiting import wait_until


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_notifications_use_only_channels_of_their_database(deployment, monkeypatch):
    redis, url = deployment.redis, f"{deployment.redis_server.url}?db=1"
    for name, value in (deployment.environment | {"SETTLEQ_REDIS_URL": url}).items():
        monkeypatch.setenv(name, value)
    deployment.ledger.send(build_open())
    deployment.start_worker(env={"SETTLEQ_REDIS_URL": url})
    with (
        redis.pubsub() as observer,
        closing(WakeUpSubscriber(url, "settleq", "w")) as subscriber,
        settleq.Client(url, keys=KEYS) as client,
    ):
        observer.psubscribe("settleq:*")
        wait_until(observer.get_message)
        subscriber.subscribe()
        settleq.apply(json.dumps(build_admit("in-process")))
        assert subscriber.wait_for_holder(30, None) == "in-process"
        client.session.cancel_timeout = 30
        with pytest.raises(settleq.TimedOutError):
            client.admit("w", "queued", settleq.Write("a.txt", ""), timeout=0.1)
        observer.ping()
        messages = takewhile(lambda message: message["type"] != "pong", observer.listen())
        channels = {message["channel"].decode() for message in messages}
        expected = {"settleq:wake:w@1", "settleq:news:w:in-process@1", "settleq:news:w:queued@1"}
        assert channels == expected
        subscribed = {channel.decode() for channel in redis.pubsub_channels("settleq:*")}
        assert subscribed == expected - {"settleq:news:w:in-process@1"}


def test_channel_names_of_database_zero_have_no_suffix():
    keys = RedisKeys("settleq")
    assert keys.format_wake_up_channel("w") == "settleq:wake:w"
    assert keys.format_notification_channel("w", "a") == "settleq:news:w:a"
