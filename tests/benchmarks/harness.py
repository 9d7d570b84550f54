"""Fresh servers for each measurement, and results as medians of ratios taken in the same round."""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from operator import truediv
from pathlib import Path
from statistics import median

from tests.support.deployment import Deployment
from tests.support.ledger import LedgerHarness
from tests.support.servers import RedisServer

DIALECTS = ("sqlite", "postgresql")


@contextmanager
def start_deployment(postgres, dialect="sqlite"):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = f"sqlite:///{directory}/ledger.db"
        if dialect == "postgresql":
            url = postgres.create_database()
            stack.callback(postgres.drop_database, url)
        ledger = LedgerHarness(url)
        stack.callback(ledger.close)
        redis = stack.enter_context(RedisServer("--appendonly", "yes"))
        yield stack.enter_context(
            closing(Deployment(redis, ledger, directory, fresh_processes=True))
        )


@contextmanager
def suspend_processes(pids, delay=0.7):
    """Stop the warm workers `pids` for the block, so that a backlog builds up."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(delay)  # Redis would hand a blocked settleq worker its first batch ahead of time.
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def time_call(function, *arguments, **keywords):
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_time


def time_cli(deployment, *arguments):
    """Return the seconds and the peak megabytes of one successful run of the command line."""
    start_time = time.perf_counter()
    process, peak_megabytes = deployment.spawn("-m", "settleq", *arguments), 0
    while True:
        try:
            status = process.wait(0.01)
            break
        except subprocess.TimeoutExpired:
            peak_megabytes = max(peak_megabytes, read_memory_megabytes(process.pid, "VmHWM"))
    assert status == 0, process.log.read_text()[-2000:]
    return time.perf_counter() - start_time, peak_megabytes


def read_memory_megabytes(pid, field="VmRSS"):
    match = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) / 1024 if match else 0


def print_comparison(title, unit, samples_by_target):
    """Print each target's median, and the median of the first target's ratio to it."""
    (first_name, first_samples), *other_targets = samples_by_target.items()
    print(f"{title}\n{_format_median(first_name, first_samples, unit)}")
    for name, samples in other_targets:
        ratio = median(map(truediv, first_samples, samples, strict=True))
        print(f"{_format_median(name, samples, unit)}  (ratio {ratio:.2f})")


def _format_median(name, samples, unit):
    value = median(samples)
    return f"  {name:<24}{value:>12,.{2 if value < 100 else 0}f} {unit}"
