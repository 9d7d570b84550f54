"""A worker process whose ledger injects a fault into each batch that contains `FAULT_MARKER`."""

import os
import resource
import signal
from enum import StrEnum, auto
from pathlib import Path

from settleq.broker.connection import connect_redis
from settleq.ledger.backends.factory import connect_database
from settleq.ledger.ledger import Ledger
from settleq.protocol.errors import UnavailableError
from settleq.settings import Settings
from settleq.worker.batch_worker import BatchWorker
from tests.support.rq_jobs import LEASES_KEY
from tests.support.waiting import wait_until

FAULT_MARKER = "inject-fault"
OUTAGE_MESSAGE = "Injected database outage."

_FAULT_INJECTED_KEY = "fault_injected"
_FAULT_CLEARED_KEY = "fault_cleared"


class Fault(StrEnum):
    BLOCK = auto()
    """Wait for `clear_fault`, then apply the batch."""
    KILL_BEFORE_COMMIT = auto()
    KILL_AFTER_COMMIT = auto()
    EXCEPTION = auto()
    OUTAGE = auto()
    SWEEP_OUTAGE = auto()
    """Fail the first sweep that runs while a batch is prefetched. This needs no marker."""


class FaultyLedger(Ledger):
    def __init__(self, settings, redis, fault):
        super().__init__(connect_database(settings.database_url), settings.load_owner_keys())
        self._redis = redis
        self._fault = fault

    def apply_batch(self, deliveries):
        has_marker = any(FAULT_MARKER.encode() in delivery.text for delivery in deliveries)
        has_poison = any(getattr(delivery, "code", "") == "poison" for delivery in deliveries)
        if not has_marker or has_poison:
            return super().apply_batch(deliveries)
        if self._fault is Fault.KILL_AFTER_COMMIT:
            super().apply_batch(deliveries)
        self._redis.set(_FAULT_INJECTED_KEY, 1)
        match self._fault:
            case Fault.KILL_BEFORE_COMMIT | Fault.KILL_AFTER_COMMIT:
                os.kill(os.getpid(), signal.SIGKILL)
            case Fault.EXCEPTION:
                raise MemoryError
            case Fault.OUTAGE:
                raise UnavailableError(OUTAGE_MESSAGE)
        wait_until(lambda: self._redis.exists(_FAULT_CLEARED_KEY), timeout=120)
        return super().apply_batch(deliveries)

    def sweep_waiters(self):
        if self._fault is not Fault.SWEEP_OUTAGE:
            return super().sweep_waiters()
        if self._redis.exists(LEASES_KEY):
            raise UnavailableError(OUTAGE_MESSAGE)
        return {}  # Any result but None makes the worker sweep again before the next batch.


def start_faulty_worker(deployment, fault, *, lease_ttl=0.2, burst=False):
    """Start a worker in `deployment` that injects `fault`, and return its process."""
    return deployment.spawn_function(run_faulty_worker, fault, lease_ttl, burst)


def run_faulty_worker(fault, lease_ttl, burst):
    settings = Settings()
    redis = connect_redis(settings.redis_url)
    ledger = FaultyLedger(settings, redis, fault)
    worker = BatchWorker(redis, settings.queue, ledger, lease_ttl=lease_ttl, retry_interval=0.05)
    worker.work(burst)


def run_memory_limited_worker(headroom_bytes):
    """Run a burst whose address space can grow by `headroom_bytes` after its start-up."""

    class MemoryLimitedLedger(Ledger):
        def sweep_waiters(self):
            if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
                page_count = int(Path("/proc/self/statm").read_text().split()[0])
                limit = page_count * resource.getpagesize() + headroom_bytes
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            return super().sweep_waiters()

    settings = Settings()
    ledger = MemoryLimitedLedger(
        connect_database(settings.database_url), settings.load_owner_keys()
    )
    BatchWorker(connect_redis(settings.redis_url), settings.queue, ledger, lease_ttl=0.2).work(True)


def wait_for_fault(redis):
    """Wait until a worker has reached its fault."""
    wait_until(lambda: redis.exists(_FAULT_INJECTED_KEY))


def clear_fault(redis):
    """Unblock the workers that inject `Fault.BLOCK`."""
    redis.set(_FAULT_CLEARED_KEY, 1)
