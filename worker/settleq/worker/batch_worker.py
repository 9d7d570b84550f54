"""An RQ worker whose loop leases, applies and replies to batches, not to single jobs."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

from rq import worker_registration
from rq.worker import BaseWorker, WorkerStatus

from settleq.broker.clock_offset import publish_clock_offset
from settleq.broker.connection import (
    Redis,
    RedisError,
    build_unavailable_error,
    suppress_redis_errors,
)
from settleq.broker.consumer import LEASE_TTL_SECONDS, Consumer, Job, publish_wake_ups
from settleq.internal.batching import DEFAULT_BATCH_SIZE, iter_batches
from settleq.internal.deadline import Deadline
from settleq.ledger.chunk_deletion import sweep_uploads
from settleq.ledger.ledger import Ledger
from settleq.protocol.decoding import decode_command
from settleq.protocol.deliveries import (
    MAX_CRASH_COUNT,
    Delivery,
    InvalidDelivery,
    build_crash_error,
    parse_leading_fields,
    reject_delivery,
)
from settleq.protocol.errors import SetupError, UnavailableError
from settleq.protocol.replies import DeliveryResult, Rejected
from settleq.protocol.values import TimestampMicros

log = logging.getLogger(__name__)

RETRY_INTERVAL_SECONDS = 0.5

_SWEEP_INTERVAL_SECONDS = 0.5
_UPLOAD_SWEEP_INTERVAL_SECONDS = 5
_CLOCK_OFFSET_INTERVAL_SECONDS = 2
_BURST_POLL_TIMEOUT_SECONDS = 0.05
_LIVENESS_TIMEOUT_SECONDS = 60
_REGISTRATION_TTL_SECONDS = 15
_HEARTBEATS_PER_LEASE = 6


class BatchWorker(BaseWorker):
    """A worker that applies the commands of `queue` to `ledger`, at most `batch_size` a commit.

    It inherits RQ's registration, heartbeats, signal handling and control commands, but never
    loads an RQ `Job`. Its lease expires `lease_ttl` after its last heartbeat. During an outage
    of Redis or the database, it retries every `retry_interval` seconds.
    """

    def __init__(
        self,
        redis: Redis,
        queue: str,
        ledger: Ledger,
        *,
        name: str | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        lease_ttl: float = LEASE_TTL_SECONDS,
        retry_interval: float = RETRY_INTERVAL_SECONDS,
    ) -> None:
        super().__init__(
            [queue], name, connection=redis, serializer="json", worker_ttl=_REGISTRATION_TTL_SECONDS
        )
        self._queue_name = queue
        self._ledger = ledger
        self._batch_size = batch_size
        self._heartbeat_interval = lease_ttl / _HEARTBEATS_PER_LEASE
        self._retry_interval = retry_interval
        self._consumer = Consumer(redis, queue, self.name, lease_ttl)
        self._sweep_deadline = Deadline(0)
        self._upload_sweep_deadline = Deadline(0)
        self._clock_offset_deadline = Deadline(0)
        self._liveness_deadline = Deadline(_LIVENESS_TIMEOUT_SECONDS)
        self._outage_message: str | None = None
        self._loop_exited = threading.Event()
        self.on_batch: Callable[[Sequence[DeliveryResult], float], None] | None = None
        """A callback that receives the results of each commit, and its duration in seconds."""

    @property
    def is_responsive(self) -> bool:
        """Whether the main loop is making progress. Retrying during an outage counts."""
        return not self._liveness_deadline.is_expired

    @property
    def is_ready(self) -> bool:
        """Whether the worker is responsive, has no outage, and is not shutting down."""
        return self.is_responsive and self._outage_message is None and not self._stop_requested

    @property
    def dropped_job_count(self) -> int:
        """The number of queued ids that this worker has dropped because their job was gone."""
        return self._consumer.dropped_job_count

    @override
    def work(self, burst: bool = False, *_: Any, **__: Any) -> bool:
        """Apply commands until a shutdown request or, with `burst`, until no job remains.

        Return whether any job was processed. Raises `SetupError` if the ledger becomes unusable,
        and `RedisError` if Redis fails during start-up.
        """
        self._install_signal_handlers()  # type: ignore[no-untyped-call]
        self.bootstrap(logging_level=None)
        heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        heartbeat_thread.start()
        has_crashed = False
        try:
            while not self._stop_requested:
                try:
                    if not self._run_iteration(burst):
                        break
                except RedisError as error:
                    # The batch is abandoned and requeued. Its committed commands will be adopted.
                    self._wait_before_retry(build_unavailable_error(error))
                except UnavailableError as error:
                    # The sweep could not reach the database, and a batch may be prefetched.
                    self._mark_database_outage()
                    self._wait_before_retry(error)
        except Exception as error:
            # A command can cause an exception as well as a kill, so both count as a crash.
            has_crashed = not isinstance(error, SetupError)
            raise
        finally:
            self._loop_exited.set()
            heartbeat_thread.join()
            with suppress_redis_errors():
                self._consumer.release_lease(has_crashed=has_crashed)
                self.teardown()  # type: ignore[no-untyped-call]
        return self.successful_job_count > 0

    @override
    def register_birth(self) -> None:
        """Register with RQ if Redis allows it, and otherwise leave that to the next heartbeat.

        At `maxmemory` Redis rejects the registration, and only a worker can free that memory.
        """
        with suppress_redis_errors():
            super().register_birth()  # type: ignore[no-untyped-call]
            self._refresh_registration()

    @override
    def set_state(self, state: str, pipeline: object = None) -> None:
        """Store `state` in memory. The next heartbeat writes it to Redis."""
        self._state = state

    @override
    def subscribe(self) -> None:
        """Start the thread that receives RQ's control commands.

        RQ's own thread can delay a shutdown by a minute, and exits on an unexpected error.
        """
        self.pubsub = self.connection.pubsub()
        self.pubsub.subscribe(**{self.pubsub_channel_name: self.handle_payload})
        self.pubsub_thread = self.pubsub.run_in_thread(  # type: ignore[assignment]
            self._retry_interval,
            daemon=True,
            exception_handler=lambda *_: time.sleep(self._retry_interval),
        )

    @override
    def _shutdown(self) -> None:
        """Stop after this iteration. RQ raises in an idle worker, which could interrupt a claim."""
        self._stop_requested = True

    def _run_iteration(self, burst: bool) -> bool:
        """Sweep, then process one batch or wait for one. Return False at the end of a `burst`."""
        self._liveness_deadline.reset()
        self._publish_clock_offset()
        has_swept = self._sweep_waiters() or self._sweep_uploads()
        if has_swept:
            poll_timeout = 0.0
        else:
            poll_timeout = _BURST_POLL_TIMEOUT_SECONDS if burst else _SWEEP_INTERVAL_SECONDS
        batch = self._consumer.claim_jobs(self._batch_size, poll_timeout)
        if batch.jobs:
            self._state = WorkerStatus.BUSY
            self._process_jobs(batch.jobs)
            return True
        self._state = WorkerStatus.SUSPENDED if batch.is_suspended else WorkerStatus.IDLE
        self._clear_outage()
        # Another lease may belong to a crashed worker, so a burst waits until it ends or expires.
        return has_swept or not burst or batch.other_lease_count > 0 or batch.dropped_count > 0

    def _process_jobs(self, jobs: Sequence[Job]) -> None:
        """Apply `jobs` and reply to them. Return early on a shutdown request or a lost lease."""
        remaining_count = len(jobs)
        # A compressed job can expand far beyond its stored size, so jobs are decoded lazily.
        for deliveries in iter_batches(
            _iter_deliveries(jobs), lambda delivery: len(delivery.text), self._batch_size
        ):
            while deliveries:
                start_time = time.monotonic()
                results = self._apply_deliveries(deliveries)
                if not results:
                    return
                self._record_results(results, time.monotonic() - start_time)
                deliveries = deliveries[len(results) :]
                remaining_count -= len(results)
                if not remaining_count:
                    self._consumer.finish_batch(results)
                elif not self._consumer.send_replies(results):
                    return

    def _apply_deliveries(self, deliveries: Sequence[Delivery]) -> list[DeliveryResult]:
        """Apply a prefix of `deliveries`, retrying during a database outage.

        Return no results only if a shutdown is requested during the outage.
        """
        while True:
            try:
                results = self._ledger.apply_batch(deliveries)
            except UnavailableError as error:
                self._mark_database_outage()
                if self._stop_requested:
                    return []
                self._wait_before_retry(error)
            else:
                self._clear_outage()
                return results

    def _sweep_waiters(self) -> bool:
        """Refuse expired waiters if a sweep is due, and return whether a workspace changed."""
        if not self._sweep_deadline.is_expired:
            return False
        wake_ups_by_workspace = self._ledger.sweep_waiters()
        if wake_ups_by_workspace is None:
            self._sweep_deadline = Deadline(_SWEEP_INTERVAL_SECONDS)
            self._ledger.database.checkpoint_wal()
            return False
        publish_wake_ups(self.connection, self._queue_name, wake_ups_by_workspace.items())
        return bool(wake_ups_by_workspace)

    def _sweep_uploads(self) -> bool:
        """Delete a few expired chunks if a sweep is due, and return whether there were any."""
        if not self._upload_sweep_deadline.is_expired:
            return False
        if sweep_uploads(self._ledger.database):
            return True
        self._upload_sweep_deadline = Deadline(_UPLOAD_SWEEP_INTERVAL_SECONDS)
        return False

    def _publish_clock_offset(self) -> None:
        """Publish the offset of the database's clock if that is due, and if Redis accepts it."""

        def read_database_clock() -> TimestampMicros:
            with self._ledger.database.begin_read() as (_, clock):
                return clock()

        if self._clock_offset_deadline.is_expired:
            with suppress_redis_errors():
                publish_clock_offset(self.connection, self._queue_name, read_database_clock)
            self._clock_offset_deadline = Deadline(_CLOCK_OFFSET_INTERVAL_SECONDS)

    def _record_results(self, results: Sequence[DeliveryResult], duration_seconds: float) -> None:
        self.successful_job_count += len(results)
        if self.on_batch:
            self.on_batch(results, duration_seconds)
        for result in results:
            if isinstance(reply := result.reply, Rejected) and reply.dead_letter:
                fields = {"dead_letter": reply.dead_letter, "code": reply.code}
                log.warning("Dead letter %s: %s", *fields.values(), extra={"fields": fields})

    def _mark_database_outage(self) -> None:
        with suppress_redis_errors():
            self._consumer.mark_database_outage()

    def _wait_before_retry(self, error: UnavailableError) -> None:
        """Sleep for the retry interval. Log `error` unless it repeats the previous one."""
        self._liveness_deadline.reset()
        if self._outage_message != str(error):
            self._outage_message = str(error)
            log.error("%s Retrying every %g s.", error, self._retry_interval)
        time.sleep(self._retry_interval)

    def _clear_outage(self) -> None:
        if self._outage_message:
            self._outage_message = None
            log.info("Recovered from the outage.")

    def _send_heartbeats(self) -> None:
        while not self._loop_exited.wait(self._heartbeat_interval):
            with suppress_redis_errors():
                self._consumer.renew_lease()
                self._refresh_registration()

    def _refresh_registration(self) -> None:
        """Write the complete registration, because Redis may have lost its data."""
        self._consumer.register_queue()
        with self.connection.pipeline() as pipeline:
            pipeline.hset(self.key, mapping=self.serialize())
            pipeline.hset(self.key, "successful_job_count", str(self.successful_job_count))
            pipeline.hset(self.key, "state", self._state)
            worker_registration.register(self, pipeline)
            self.heartbeat(_REGISTRATION_TTL_SECONDS, pipeline)
            pipeline.execute()


def _iter_deliveries(jobs: Sequence[Job]) -> Iterator[Delivery]:
    """Decode each of `jobs`, and reject as `poison` those that have reached `MAX_CRASH_COUNT`."""
    for job in jobs:
        text = job.decode_command_text()
        if isinstance(text, InvalidDelivery):
            yield text
        elif job.crash_count < MAX_CRASH_COUNT:
            yield decode_command(text)
        else:
            error = build_crash_error(job.crash_count)
            # Decoding identifies the command, so that a retry can resolve the dead letter. A higher
            # crash count means that decoding itself crashed a worker, so it is skipped.
            yield (
                reject_delivery(decode_command(text), error)
                if job.crash_count == MAX_CRASH_COUNT
                else InvalidDelivery.from_error(text, error, parse_leading_fields(text))
            )
