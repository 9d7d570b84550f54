"""Cancellation of `AsyncClient`'s calls, and their use from several event loops."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from settleq import AsyncClient, AsyncWorkspace
from settleq.broker.async_transport import AsyncTransport
from tests.support.commands import build_admit, build_get, build_open
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings(
    "error::ResourceWarning", "error::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def client(deployment):
    gc.collect()  # The garbage of earlier tests must not cause a warning in this one.
    deployment.ledger.send(build_open())
    client = AsyncClient(f"{deployment.redis_server.url}?client_name=agent")
    client.session.cancel_timeout = 30
    return client


def count_connections(redis):
    return sum(connection["name"] == "agent" for connection in redis.client_list())


def get_state(deployment):
    return deployment.ledger.send(build_get())


async def cancel_in_scope(call, condition):
    """Await `call` in an anyio scope, and cancel that scope once `condition` is true."""
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(call)
        await asyncio.to_thread(wait_until, condition)
        task_group.cancel_scope.cancel()


def test_workspace_withdraws_change_when_anyio_scope_is_cancelled(deployment, client):
    deployment.ledger.send(build_admit("holder"))
    deployment.start_worker()

    async def write():
        await AsyncWorkspace("w", client).write("a.txt", "text", operation="a")

    asyncio.run(cancel_in_scope(write, lambda: get_state(deployment)["waiting"]))
    assert deployment.ledger.send(build_get("a"))["code"] == "cancelled"
    wait_until(lambda: count_connections(deployment.redis) == 0)


def test_workspace_withdraws_change_when_task_is_cancelled_repeatedly(deployment, client):
    deployment.ledger.send(build_admit("holder"))
    deployment.start_worker()

    async def run_scenario():
        task = asyncio.create_task(AsyncWorkspace("w", client).write("a.txt", "text"))
        await asyncio.to_thread(wait_until, lambda: get_state(deployment)["waiting"])
        while task.cancel():
            await asyncio.sleep(0)
        await asyncio.to_thread(wait_until, lambda: not get_state(deployment)["waiting"])

    asyncio.run(run_scenario())


def test_pause_is_released_when_anyio_scope_is_cancelled_after_grant(
    deployment, client, monkeypatch
):
    async def send_and_block(admission, text, *_):
        deployment.ledger.send(text)
        await anyio.sleep_forever()

    monkeypatch.setattr(client.session, "_send_and_poll", send_and_block)
    deployment.start_worker()
    asyncio.run(
        cancel_in_scope(lambda: client.pause("w"), lambda: get_state(deployment)["reserved_by"])
    )
    assert get_state(deployment)["reserved_by"] is None


def test_transport_discards_unread_responses_when_cancelled_at_any_await(redis_server):
    transport = AsyncTransport(redis_server.url)

    async def run_scenario():
        for step_count in range(30):
            task = asyncio.create_task(transport.execute(("PING",), ("BLPOP", "missing", 0.01)))
            for _ in range(step_count):
                await asyncio.sleep(0)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
            assert await transport.execute(("ECHO", "expected")) == [b"expected"]

    asyncio.run(run_scenario())


def test_client_works_in_consecutive_and_concurrent_event_loops(deployment, client):
    deployment.start_worker()

    async def get_revisions():
        return [head.revision for head in await asyncio.gather(client.head("w"), client.head("w"))]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: asyncio.run(get_revisions()), range(8))) == [[1, 1]] * 8
    wait_until(lambda: count_connections(deployment.redis) == 0)
    asyncio.run(client.close())
    gc.collect()


def test_client_closes_connections_when_it_is_garbage_collected(deployment, client):
    url = f"{deployment.redis_server.url}?client_name=agent"
    assert asyncio.run(AsyncClient(url).fetch_presence("w")) is None
    gc.collect()
    wait_until(lambda: count_connections(deployment.redis) == 0)
