"""A worker's Prometheus metrics and health checks, served over HTTP."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from settleq.broker.connection import suppress_redis_errors
from settleq.broker.status import fetch_queue_status
from settleq.ledger import dead_letters
from settleq.ledger.backends.base import Database
from settleq.ledger.views import workspaces
from settleq.protocol.errors import ArgumentError, SettleqError
from settleq.protocol.replies import DeliveryResult, get_reply_status
from settleq.worker.batch_worker import BatchWorker


class WorkerMetrics(Collector):
    """The metrics of `worker` and of its `database`.

    Every label value comes from a fixed set, so none can contain producer text.
    """

    def __init__(self, worker: BatchWorker, database: Database) -> None:
        self._worker = worker
        self._database = database
        self._registry = registry = prometheus.CollectorRegistry(auto_describe=False)
        self._command_counter = prometheus.Counter(
            "settleq_commands", "Commands processed.", ["status", "code"], registry=registry
        )
        self._duration_histogram = prometheus.Histogram(
            "settleq_batch_seconds",
            "Time to apply a batch, including waits for the database.",
            registry=registry,
            buckets=(0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30),
        )
        self._size_histogram = prometheus.Histogram(
            "settleq_batch_size",
            "Commands per commit.",
            registry=registry,
            buckets=(1, 4, 16, 64, 256, 1024),
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        worker.on_batch = self._observe_batch

    @override
    def collect(self) -> Iterator[Metric]:
        """Read the metrics for one scrape, omitting those whose server is unavailable."""
        worker = self._worker
        yield GaugeMetricFamily(
            "settleq_ready", "Whether the worker can process jobs.", int(worker.is_ready)
        )
        yield CounterMetricFamily(
            "settleq_dropped_jobs", "Queued ids whose job was gone.", worker.dropped_job_count
        )
        with suppress_redis_errors():
            queue = fetch_queue_status(worker.connection, worker.queue_names()[0])
            yield GaugeMetricFamily("settleq_queue_depth", "Queued jobs.", queue.depth)
            if queue.age_seconds is not None:
                yield GaugeMetricFamily(
                    "settleq_queue_age_seconds", "Age of the oldest queued job.", queue.age_seconds
                )
        with suppress(SettleqError):
            yield GaugeMetricFamily(
                "settleq_oldest_reservation_seconds",
                "Age of the oldest reservation.",
                workspaces.get_oldest_reservation_seconds(self._database),
            )
            dead_letter_gauge = GaugeMetricFamily(
                "settleq_dead_letters", "Unresolved dead letters.", labels=["code"]
            )
            for code, dead_letter_count in dead_letters.count_by_code(self._database).items():
                dead_letter_gauge.add_metric([code], dead_letter_count)
            yield dead_letter_gauge

    def build_response(self, path: str) -> tuple[HTTPStatus, bytes]:
        """Return the status and the body of the response to a GET request for `path`."""
        if path == "/metrics":
            return HTTPStatus.OK, prometheus.generate_latest(self._registry)
        checks = {"/healthz": self._worker.is_responsive, "/readyz": self._worker.is_ready}
        if path not in checks:
            return HTTPStatus.NOT_FOUND, b"Unknown path. Use /metrics, /healthz or /readyz.\n"
        if checks[path]:
            return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.SERVICE_UNAVAILABLE, b"unavailable\n"

    def _observe_batch(self, results: Sequence[DeliveryResult], duration_seconds: float) -> None:
        counts_by_labels = Counter(
            (get_reply_status(result.reply), getattr(result.reply, "code", ""))
            for result in results
        )
        for labels, command_count in counts_by_labels.items():
            self._command_counter.labels(*labels).inc(command_count)
        self._duration_histogram.observe(duration_seconds)
        self._size_histogram.observe(len(results))


def start_metrics_server(metrics: WorkerMetrics, host: str, port: int) -> None:
    """Serve `metrics` on `host` and `port` in a daemon thread.

    Raises `ArgumentError` if that address cannot be bound.
    """

    class RequestHandler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = metrics.build_response(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)

        @override
        def log_message(self, format: str, *args: object) -> None:
            """Log nothing: an entry for each scrape would dominate the worker's log."""

    try:
        server = ThreadingHTTPServer((host, port), RequestHandler)
    except OSError as error:
        raise ArgumentError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. Change `metrics_port`.",
            parameter="metrics_port",
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
