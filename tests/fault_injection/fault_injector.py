"""Random faults in workers, an owner, Redis and PostgreSQL, and the recovery from each."""

import signal
import time
from collections import Counter
from contextlib import suppress
from random import Random

from redis import RedisError

from settleq.internal.deadline import Deadline
from tests.support.failpoints import run_owner, run_worker
from tests.support.rq_jobs import get_crash_count

LEASE_TTL_SECONDS = 0.4
POLL_INTERVAL_SECONDS = 0.01
_MAX_BURST_SIZE = 6


class SupervisedService:
    """A worker or an owner that is restarted as a process supervisor would restart it.

    `spawn_process` takes a unique instance name. Once the process has logged `ready_message`, it
    must not exit unless it is killed.
    """

    def __init__(self, role, ready_message, spawn_process):
        self._role = role
        self._ready_message = ready_message
        self._spawn_process = spawn_process
        self._start_count = 0
        self.start()

    def start(self):
        self._start_count += 1
        self.instance_name = f"{self._role}-{self._start_count}"
        self.process = self._spawn_process(self.instance_name)

    def restart_if_exited(self):
        """Restart the process if it failed to start because Redis was down, which is expected."""
        if self.process.poll() is not None:
            output = self.process.log.read_text()
            assert self._ready_message not in output, f"{self.instance_name} exited:\n{output}"
            assert "redis" in output.lower(), f"{self.instance_name} failed to start:\n{output}"
            self.start()


class FaultInjector:
    """Two workers and an owner of `repository` in `deployment`, and a seeded sequence of faults.

    Each fault is a generator that injects it, yields its duration in seconds, and then recovers.
    Faults overlap, but each target has at most one at a time. `seed` determines their order, but
    not their timing. `postgres` is None for SQLite.
    """

    def __init__(self, deployment, postgres, repository, seed):
        def spawn_worker(name):
            return deployment.spawn_function(
                run_worker, worker_name=name, lease_ttl=LEASE_TTL_SECONDS
            )

        def spawn_owner(_name):
            return deployment.spawn_function(run_owner, repository)

        self.fault_counts = Counter()
        self.active_faults = {}
        """The deadline and the generator of each fault in progress, by its target."""
        self._workers = [
            SupervisedService(role, "Listening on", spawn_worker)
            for role in ("worker-a", "worker-b")
        ]
        self._owner = SupervisedService("owner", "Serving", spawn_owner)
        self._redis_server = deployment.redis_server
        self._redis = deployment.redis
        self._postgres = postgres
        self._random = Random(seed)
        self._schedule = self._iter_schedule()

    def inject_burst(self):
        """Inject several faults in succession, so that some hit the recovery from others."""
        for _ in range(self._random.randint(1, _MAX_BURST_SIZE)):
            self._inject_next_fault()

    def advance_faults(self):
        """Recover from the faults whose duration has elapsed, and restart exited services."""
        for target, (deadline, fault) in list(self.active_faults.items()):
            if deadline.is_expired:
                next(fault, None)
                del self.active_faults[target]
        if self._redis_server not in self.active_faults:
            for service in (*self._workers, self._owner):
                if service not in self.active_faults:
                    service.restart_if_exited()

    def _iter_schedule(self):
        """Yield the faults in shuffled rounds, so that even a short run has every kind."""
        faults = [
            *[("worker SIGKILL", self._kill_worker, worker) for worker in self._workers],
            *[("worker SIGSTOP", self._suspend_service, worker) for worker in self._workers],
            ("owner SIGKILL", self._kill_service, self._owner),
            ("owner SIGSTOP", self._suspend_service, self._owner),
            ("Redis restart", self._restart_redis, self._redis_server),
            ("Redis FLUSHALL", self._flush_redis, self._redis_server),
            ("Redis maxmemory", self._limit_redis_memory, self._redis_server),
        ]
        if self._postgres:
            faults.append(("PostgreSQL restart", self._restart_postgres, self._postgres))
        while True:
            for fault in self._random.sample(faults, len(faults)):
                yield *fault, Random(self._random.random())

    def _inject_next_fault(self):
        kind, create_fault, target, random = next(self._schedule)
        time.sleep(random.uniform(0, 0.1))  # Without jitter, a fault would always follow a reply.
        while target in self.active_faults:
            time.sleep(POLL_INTERVAL_SECONDS)
            self.advance_faults()
        fault = create_fault(target, random)
        if (duration := next(fault, None)) is not None:
            self.fault_counts[kind] += 1
            self.active_faults[target] = Deadline(duration), fault

    def _kill_service(self, service, random):
        service.restart_if_exited()
        service.process.kill()
        service.process.wait()
        yield random.uniform(0, 0.2)
        service.start()

    def _kill_worker(self, worker, random):
        """Kill `worker`, unless that would attribute a second crash to one job.

        A job that is isolated in three crashes is correctly rejected as poison. A worker that was
        suspended past its lease also counts as a crash, until its next call to Redis.
        """
        worker.process.send_signal(signal.SIGSTOP)
        with suppress(RedisError):
            job_ids = self._redis.lrange(f"settleq:lease:{worker.instance_name}", 0, 0)
            has_attributed_crash = self._redis.exists(f"settleq:blamed:{worker.instance_name}")
            if has_attributed_crash or (
                job_ids and get_crash_count(self._redis, job_ids[0].decode())
            ):
                worker.process.resume()
                return
        yield from self._kill_service(worker, random)

    def _suspend_service(self, service, random):
        service.process.send_signal(signal.SIGSTOP)
        yield random.uniform(0.5, 2) * LEASE_TTL_SECONDS
        service.process.resume()

    def _restart_redis(self, server, random):
        """Restart `server` from its last snapshot, which redelivers jobs that had replies."""
        if random.random() < 0.5:
            self._redis.save()
        server.stop(signal.SIGKILL)
        yield random.uniform(0, 0.2)
        server.start()

    def _flush_redis(self, _server, _random):
        self._redis.flushall()
        yield 0

    def _limit_redis_memory(self, _server, random):
        """Set `maxmemory` so that Redis refuses either every write or a part of the load."""
        used_bytes = self._redis.info("memory")["used_memory"]
        self._redis.config_set("maxmemory", random.choice([1, used_bytes + 50_000]))
        yield random.uniform(0.1, 0.4)
        self._redis.config_set("maxmemory", 0)

    def _restart_postgres(self, server, random):
        """Restart `server`. SIGQUIT skips the shutdown checkpoint, which forces crash recovery."""
        server.stop(random.choice([signal.SIGINT, signal.SIGQUIT]))
        yield 0
        server.start()
