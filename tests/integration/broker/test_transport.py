"""The reuse of pooled connections by `BlockingTransport`, on a real Redis."""

import os
import signal
from contextlib import suppress
from functools import partial
from multiprocessing import get_context

import pytest
from redis.connection import AbstractConnection

from settleq import UnavailableError
from settleq.broker.transport import BlockingTransport, run_sync
from tests.support.processes import ForkedProcess
from tests.support.waiting import wait_until


@pytest.fixture
def redis(redis_server):
    return redis_server.client


@pytest.fixture
def transport(redis_server):
    return BlockingTransport(redis_server.url)


def execute_command(transport, *command):
    (response,) = run_sync(transport.execute(command))
    return response


def receive_two_messages(transport, channel, publish_messages):
    """Subscribe to `channel`, call `publish_messages`, then wait for a message and poll for one."""

    async def subscribe_and_receive():
        async with transport.subscribe(channel) as receive_message:
            publish_messages()
            return await receive_message(5), await receive_message(0)

    return run_sync(subscribe_and_receive())


def test_execute_discards_unread_response_when_interrupted(transport, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    execute_command(transport, "PING")
    with monkeypatch.context() as patch:
        patch.setattr(AbstractConnection, "read_response", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            execute_command(transport, "BLPOP", "missing", 1)
    assert execute_command(transport, "ECHO", "expected") == b"expected"


def test_pooled_subscription_receives_only_its_channel_after_outage(transport, redis_server, redis):
    async def receive_after_outage():
        async with transport.subscribe("a") as receive_message:
            redis_server.stop(signal.SIGKILL)
            with suppress(UnavailableError):
                await receive_message(0.2)
            redis_server.start()
        async with transport.subscribe("b"):
            redis.publish("b", "another operation's reply")
        async with transport.subscribe("c") as receive_message:
            wait_until(lambda: redis.publish("c", "expected"))
            while not (message := await receive_message(5)):
                pass
            return message

    assert run_sync(receive_after_outage()) == b"expected"


def test_pooled_subscription_receives_only_its_new_channel(transport, redis):
    def publish_to_both_channels():
        redis.publish("old", "unexpected")
        redis.publish("new", "expected")

    publish_first = partial(redis.publish, "old", "first")
    assert receive_two_messages(transport, "old", publish_first) == (b"first", None)
    redis.publish("old", "stale")
    assert receive_two_messages(transport, "new", publish_to_both_channels) == (b"expected", None)


def test_pool_replaces_connections_that_redis_closed(transport, redis):
    for message in (b"before", b"after"):
        assert execute_command(transport, "ECHO", message) == message
        publish_message = partial(redis.publish, "a", message)
        assert receive_two_messages(transport, "a", publish_message) == (message, None)
        for client_type in ("normal", "pubsub"):
            assert redis.client_kill_filter(_type=client_type, skipme=True)


def assert_fork_uses_new_connection(redis_url):
    fetch_client_id = partial(execute_command, BlockingTransport(redis_url), "CLIENT", "ID")
    parent_id = fetch_client_id()
    child = get_context("fork").Process(target=lambda: os._exit(fetch_client_id() == parent_id))
    child.start()
    child.join()
    assert (child.exitcode, fetch_client_id()) == (0, parent_id)


def test_pool_does_not_share_connection_with_forked_child(redis_server, tmp_path):
    # pytest's process has threads, so the fork happens in a child of the fork server.
    process = ForkedProcess(
        assert_fork_uses_new_connection, [redis_server.url], dict(os.environ), tmp_path / "log"
    )
    assert process.wait_for_exit().returncode == 0


@pytest.mark.parametrize(
    "option", ["protocol=3", "decode_responses=true", "health_check_interval=1&retry_on_timeout=1"]
)
def test_transport_ignores_url_options_that_change_responses(redis_server, redis, option):
    redis.config_resetstat()
    transport = BlockingTransport(f"{redis_server.url}?{option}&client_name=preserved")
    publish_message = partial(redis.publish, "a", "expected")
    assert receive_two_messages(transport, "a", publish_message) == (b"expected", None)
    assert execute_command(transport, "CLIENT", "GETNAME") == b"preserved"
    assert "cmdstat_ping" not in redis.info("commandstats")
