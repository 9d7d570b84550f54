"""Dramatiq with results kept. As a program, it is one worker process with two threads."""

import os
import threading

import redis

os.environ["dramatiq_queue_prefetch"] = "256"  # noqa: SIM112

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from tests.benchmarks import handler


def create_actor(url):
    client = redis.Redis.from_url(url, protocol=2, socket_timeout=None)
    broker = RedisBroker(client=client, middleware=[Results(backend=RedisBackend(client=client))])
    dramatiq.set_broker(broker)
    return dramatiq.actor(handler.handle_command, broker=broker, store_results=True)


if __name__ == "__main__":
    # It polls an empty queue, at most this many milliseconds apart.
    worker = dramatiq.Worker(
        create_actor(os.environ["SETTLEQ_REDIS_URL"]).broker, worker_threads=2, worker_timeout=2
    )
    worker.start()
    threading.Event().wait()
