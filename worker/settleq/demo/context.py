"""The state that the demo's scenarios share."""

import os
import signal
import subprocess
import time
from contextlib import closing

from rich.console import Console

from settleq.broker.connection import connect_redis
from settleq.broker.registry import count_leased_jobs, fetch_worker_names
from settleq.client.sync_client import Client
from settleq.ledger.backends.base import Database
from settleq.ledger.backends.factory import connect_database
from settleq.local_stack import SETTLEQ_COMMAND, LocalStack

_MAX_FREEZE_COUNT = 2000
_FREEZE_INTERVAL_SECONDS = 0.005


class DemoContext:
    """A running `stack`, a client of it, and the number of failed checks."""

    def __init__(self, stack: LocalStack) -> None:
        self.stack = stack
        self.client = Client()
        self.failure_count = 0
        self._console = Console(highlight=False, markup=False, soft_wrap=True)

    def report_check(self, has_passed: bool, observation: str) -> None:
        """Print `observation` with its verdict, and count it unless it `has_passed`."""
        if has_passed:
            self._console.print("  ok  ", style="green", end="")
        else:
            self.failure_count += 1
            self._console.print(" FAIL ", style="red", end="")
        self._console.print(observation)

    def print_heading(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    def run_cli(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        argv = [*SETTLEQ_COMMAND, *arguments]
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    def open_database(self) -> closing[Database]:
        return closing(connect_database(self.stack.settings.database_url))

    def get_pid(self, role: str) -> int:
        """Return the id of the stack's first process of `role`, such as "worker"."""
        return next(
            child.process.pid for child in self.stack.processes if child.name.startswith(role)
        )

    def kill_busy_worker(self) -> None:
        """Kill a worker while it has leased jobs, and report whether that succeeded."""
        job_count = self._kill_worker_during_lease()
        self.report_check(
            job_count > 0, f"a worker got SIGKILL with {job_count} unanswered command(s)"
        )

    def _kill_worker_during_lease(self) -> int:
        """Stop and resume a worker until it has a lease, kill it, and return the lease's size."""
        settings, pid = self.stack.settings, self.get_pid("worker")
        with connect_redis(settings.redis_url) as redis:
            self.stack.wait_until(lambda: pid in fetch_worker_names(redis))
            worker_name = fetch_worker_names(redis)[pid]
            for _ in range(_MAX_FREEZE_COUNT):
                os.kill(pid, signal.SIGSTOP)
                time.sleep(_FREEZE_INTERVAL_SECONDS)
                if job_count := count_leased_jobs(redis, settings.queue, worker_name):
                    os.kill(pid, signal.SIGKILL)
                    return job_count
                os.kill(pid, signal.SIGCONT)
                time.sleep(_FREEZE_INTERVAL_SECONDS)
        return 0
