"""settleq beside other queues, on the same commands."""

import json
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median, quantiles
from uuid import uuid4

from tests.benchmarks import harness
from tests.benchmarks.targets import PLACEHOLDER_ADMISSION, TARGET_CLASSES, Settleq
from tests.support import commands
from tests.support.rq_jobs import QUEUE_KEY

WORKSPACES = [f"w{index}" for index in range(2048)]


def make_random_id():
    """Return a random id, which is the worst case for an index."""
    return str(uuid4())


def measure_drain_rate(target, operation_count, make_id=make_random_id):
    """Return commands a second over backlogs of one admission or settlement per workspace."""
    target.send_and_wait(
        json.dumps(commands.build_admit("warm", WORKSPACES[0], deadline=commands.make_deadline(-1)))
    )
    elapsed_seconds = 0.0

    def drain_backlog(backlog, status):
        nonlocal elapsed_seconds
        with harness.suspend_processes(target.pids):
            jobs = target.enqueue([json.dumps(command) for command in backlog])
            start_time = time.perf_counter()
        for job in jobs[255::256]:  # Batches and threads can finish out of order.
            target.wait_for_result(job)
        elapsed_seconds += time.perf_counter() - start_time
        replies = [target.wait_for_result(job) for job in jobs]
        assert {(reply.get("status", status), reply["adopted"]) for reply in replies} == {
            (status, False)
        }
        return replies

    for _ in range(operation_count):
        keys = [(make_id(), workspace) for workspace in WORKSPACES]
        admitted = zip(
            keys,
            drain_backlog([commands.build_admit(*key) for key in keys], "admitted"),
            strict=True,
        )
        drain_backlog(
            [
                commands.build_settle(operation_id, PLACEHOLDER_ADMISSION | reply, workspace_id)
                for (operation_id, workspace_id), reply in admitted
            ],
            "settled",
        )
    return 2 * operation_count * len(WORKSPACES) / elapsed_seconds


def iter_targets(postgres, dialect, round_count):
    for _ in range(round_count):
        for target_class in TARGET_CLASSES:
            with harness.start_deployment(postgres, dialect) as deployment:
                yield target_class(deployment, WORKSPACES)


def measure_drain(postgres, round_count):
    """one worker drains 2,048 admissions, then their settlements, twice"""
    for dialect in harness.DIALECTS:
        rates = defaultdict(list)
        for target in iter_targets(postgres, dialect, round_count):
            rates[target.name].append(measure_drain_rate(target, 2))
        harness.print_comparison(dialect, "commands/s", rates)


def measure_latency(postgres, round_count):
    """one admission, from send to reply, with an idle worker"""
    for dialect in harness.DIALECTS:
        p50, p99 = defaultdict(list), defaultdict(list)
        for _ in range(round_count):
            with ExitStack() as stack:
                targets = [
                    target_class(
                        stack.enter_context(harness.start_deployment(postgres, dialect)), WORKSPACES
                    )
                    for target_class in TARGET_CLASSES
                ]
                for name, times in _measure_interleaved_latencies(targets).items():
                    p50[name].append(median(times))
                    p99[name].append(quantiles(times, n=100)[-1])
        harness.print_comparison(f"{dialect}, p50", "ms", p50)
        harness.print_comparison(f"{dialect}, p99", "ms", p99)


def _measure_interleaved_latencies(targets):
    """Take 1,000 samples of each target in blocks of 50, so that all see the same noise."""
    for target in targets:
        # Until SQLite's log has wrapped around, each commit also has to grow a file.
        for workspace in WORKSPACES[-800:]:
            target.send_and_wait(json.dumps(commands.build_admit(make_random_id(), workspace)))
    os.sync()
    times = defaultdict(list)
    for block_index in range(20):
        for target in targets:
            other_pids = [pid for other in targets if other is not target for pid in other.pids]
            with harness.suspend_processes(other_pids, 0):
                samples = []
                for workspace in WORKSPACES[55 * block_index : 55 * (block_index + 1)]:
                    text = json.dumps(commands.build_admit(make_random_id(), workspace))
                    time.sleep(0.004)  # Let the worker finish its own bookkeeping and go idle.
                    samples.append(1000 * harness.time_call(target.send_and_wait, text))
            times[target.name] += samples[5:]
    return times


def measure_worker_scaling(postgres, round_count):
    """the same backlogs with 2, 4 and 8 workers on PostgreSQL"""
    rates = defaultdict(list)
    for _ in range(round_count):
        for worker_count in (1, 2, 4, 8):
            with harness.start_deployment(postgres, "postgresql") as deployment:
                target = Settleq(deployment, WORKSPACES, worker_count)
                measure_drain_rate(target, 1)
                rates[worker_count].append(measure_drain_rate(target, 3))
                assert not any(
                    "deadlock" in process.log.read_text() for process in deployment.processes
                )
    for worker_count in (2, 4, 8):
        harness.print_comparison(
            "postgresql",
            "commands/s",
            {f"{worker_count} workers": rates[worker_count], "1": rates[1]},
        )


def measure_enqueueing(postgres, round_count):
    """send_many against RQ's enqueue_many, for 2,048 workspaces"""
    rates = defaultdict(list)
    with harness.start_deployment(postgres) as deployment, ThreadPoolExecutor() as threads:
        target = Settleq(deployment, WORKSPACES)
        for index in range(4 * round_count):
            texts = [
                json.dumps(commands.build_admit(f"op{index}", workspace))
                for workspace in WORKSPACES
            ]
            with harness.suspend_processes(target.pids):
                start_time = time.perf_counter()
                replies = threads.submit(target.client.send_many, texts)
                while deployment.redis.llen(QUEUE_KEY) < len(texts):
                    time.sleep(0.001)
                rates["send_many"].append(len(texts) / (time.perf_counter() - start_time))
            replies.result()
            with harness.suspend_processes(target.pids):
                rates["enqueue_many"].append(len(texts) / harness.time_call(target.enqueue, texts))
                deployment.redis.delete(QUEUE_KEY)
    harness.print_comparison("until all are queued", "commands/s", rates)
