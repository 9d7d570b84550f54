"""`BatchWorker`'s overrides of RQ's worker."""

import threading

import pytest

from settleq.worker.batch_worker import BatchWorker
from settleq.worker.metrics import WorkerMetrics
from tests.support.rq_jobs import QUEUE_KEY
from tests.support.waiting import wait_until


def test_teardown_stops_control_thread_when_no_message_arrives(redis_server):
    worker = BatchWorker(redis_server.client, "settleq", ledger=None)
    worker.subscribe()
    # RQ unsubscribes first, and the thread can read the confirmation before it is asked to stop.
    worker.pubsub.unsubscribe()
    wait_until(lambda: not worker.pubsub.subscribed)
    threading.Thread(target=worker.teardown, daemon=True).start()
    wait_until(lambda: not worker.pubsub_thread.is_alive())


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_metrics_count_dropped_jobs(redis_server, ledger, monkeypatch):
    worker = BatchWorker(redis_server.client, "settleq", ledger.instance)
    monkeypatch.setattr(worker, "_install_signal_handlers", lambda: None)
    redis_server.client.rpush(QUEUE_KEY, "gone-1", "gone-2")
    worker.work(burst=True)
    _, body = WorkerMetrics(worker, ledger.database).build_response("/metrics")
    assert b"\nsettleq_dropped_jobs_total 2.0\n" in body
