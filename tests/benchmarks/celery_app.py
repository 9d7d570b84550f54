"""Celery with results kept. As a program, it is one worker process with no pool."""

import os

from celery import Celery

from tests.benchmarks import handler


def create_task(url):
    path = url.removeprefix("unix://")
    app = Celery(broker=f"redis+socket://{path}", backend=f"redis+socket://{path}")
    app.conf.worker_prefetch_multiplier = 256
    return app.task(handler.handle_command, name="handle")


if __name__ == "__main__":
    quiet_options = [
        "--without-gossip",
        "--without-mingle",
        "--without-heartbeat",
        "--loglevel=ERROR",
    ]
    create_task(os.environ["SETTLEQ_REDIS_URL"]).app.worker_main(
        ["worker", "--pool=solo", *quiet_options]
    )
