"""settleq and its peers behind one interface, each with one worker process."""

import json
import time
from base64 import b64decode

import rq

from tests.benchmarks import celery_app, dramatiq_app, handler
from tests.support import commands

PLACEHOLDER_ADMISSION = {
    "dispatch": "d" * 64,
    "base": {"commit": commands.make_object_id()},
    "paths": ["a.txt"],
    "profile": "sha256:" + "0" * 64,
}
"""Peers give no `admitted` reply. This makes their settlements the same size as ours."""


class RQTarget:
    def __init__(self, deployment):
        self.redis = deployment.redis
        self.queue = rq.Queue("settleq", connection=self.redis, serializer="json")

    def enqueue(self, texts):
        return self.queue.enqueue_many(
            [rq.Queue.prepare_data(self.function, [text]) for text in texts]
        )

    def wait_for_result(self, job):
        while not (response := self.redis.xread({f"rq:results:{job.id}": 0}, block=1000)):
            pass
        return json.loads(b64decode(response[0][1][0][1][b"return_value"]))


class Settleq(RQTarget):
    name = "settleq"
    function = "settleq.apply"

    def __init__(self, deployment, workspaces, worker_count=1):
        super().__init__(deployment)
        deployment.ledger.send_batch(*map(commands.build_open, workspaces))
        self.pids = [deployment.start_worker().pid for _ in range(worker_count)]
        self.client = deployment.create_client()

    def send_and_wait(self, text):
        return self.client.send(text)


class SimpleWorker(RQTarget):
    name = "RQ SimpleWorker"
    function = "tests.benchmarks.handler.handle_command"

    def __init__(self, deployment, workspaces):
        super().__init__(deployment)
        handler.create_tables(deployment.ledger.url, workspaces)
        arguments = ["worker", "-q", "-w", "rq.SimpleWorker", "-S", "json", "settleq"]
        arguments += ["-u", deployment.redis_server.url]
        self.pids = [deployment.spawn("-m", "rq.cli", *arguments).pid]

    def send_and_wait(self, text):
        return self.wait_for_result(self.queue.enqueue(self.function, text))


class Dramatiq:
    name = "Dramatiq"

    def __init__(self, deployment, workspaces):
        handler.create_tables(deployment.ledger.url, workspaces)
        self.actor = dramatiq_app.create_actor(deployment.redis_server.url)
        self.pids = [deployment.spawn("-m", dramatiq_app.__name__).pid]

    def enqueue(self, texts):
        return list(map(self.actor.send, texts))

    def wait_for_result(self, message):
        return message.get_result(block=True, timeout=60_000)

    def send_and_wait(self, text):
        return self.wait_for_result(self.actor.send(text))


class Celery:
    name = "Celery"

    def __init__(self, deployment, workspaces):
        handler.create_tables(deployment.ledger.url, workspaces)
        self.task = celery_app.create_task(deployment.redis_server.url)
        self.redis = deployment.redis
        self.pids = [deployment.spawn("-m", celery_app.__name__).pid]

    def enqueue(self, texts):
        return [self.task.delay(text).id for text in texts]

    def wait_for_result(self, task_id):
        while not (response := self.redis.get(f"celery-task-meta-{task_id}")):
            time.sleep(0.005)
        return json.loads(response)["result"]

    def send_and_wait(self, text):
        return self.task.delay(text).get(timeout=60)


TARGET_CLASSES = [Settleq, Dramatiq, Celery, SimpleWorker]
