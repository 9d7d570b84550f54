"""Failovers in which the old primary stays up as a replica, and keeps its connections."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from settleq import AsyncClient, UnavailableError
from settleq.broker.connection import connect_redis, translate_redis_errors
from settleq.broker.notifications import WakeUpSubscriber
from tests.support.commands import build_open
from tests.support.failover import fail_over
from tests.support.poll_intervals import shorten_client_poll_intervals
from tests.support.rq_jobs import list_queued_jobs
from tests.support.waiting import wait_until


@pytest.mark.parametrize("dialect", ["sqlite"])
@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_clients_resend_to_new_primary_when_waiting_for_reply(
    deployment, monkeypatch, serves_stale_data
):
    shorten_client_poll_intervals(monkeypatch.setattr)
    deployment.ledger.send(build_open())
    deployment.redis.config_set("replica-serve-stale-data", serves_stale_data)
    with deployment.create_client() as client, ThreadPoolExecutor() as pool:
        async_call = AsyncClient(deployment.redis_server.url).head("w")
        futures = pool.submit(client.head, "w"), pool.submit(asyncio.run, async_call)
        wait_until(lambda: len(list_queued_jobs(deployment.redis)) == 2)
        with fail_over(deployment.redis_server):
            deployment.start_worker()
            assert [future.result().revision for future in futures] == [1, 1]


def test_subscriber_reconnects_when_another_connection_detects_demotion(redis_server):
    with (
        connect_redis(redis_server.url) as redis,
        closing(WakeUpSubscriber(redis_server.url, "settleq", "w")) as subscriber,
        ExitStack() as stack,
    ):
        redis.ping()
        subscriber.subscribe()
        new_primary = stack.enter_context(fail_over(redis_server))
        with pytest.raises(UnavailableError, match="is a replica"), translate_redis_errors():
            redis.set("key", "value")
        assert redis.set("key", "value")
        with pytest.raises(UnavailableError, match="demoted"):
            subscriber.wait_for_holder(0, None)
        subscriber.subscribe()
        assert new_primary.client.pubsub_channels() == [b"settleq:wake:w"]
