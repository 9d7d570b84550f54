"""What the size of a ledger, of a wait queue and of a command costs."""

import json
import time
from collections import defaultdict
from itertools import cycle, islice
from statistics import median

from settleq.protocol.decoding import decode_command
from settleq.protocol.generated_ids import generate_operation_id
from tests.benchmarks import harness
from tests.benchmarks.queues import WORKSPACES, make_random_id, measure_drain_rate
from tests.benchmarks.targets import Settleq
from tests.support import commands
from tests.support.commands import convert_to_json
from tests.support.rq_jobs import QUEUE_KEY, enqueue_commands

LARGE_WORKSPACE = "big"
ID_GENERATORS = {"rising ids": generate_operation_id, "random ids": make_random_id}


def fill_ledger(ledger, workspaces, round_count, make_id):
    """Add `round_count` operations, of three facts each, to each of `workspaces`."""
    for _ in range(round_count):
        keys = [(make_id(), workspace) for workspace in workspaces]
        admitted = zip(
            keys, ledger.send_batch(*(commands.build_admit(*key) for key in keys)), strict=True
        )
        ledger.send_batch(
            *(
                commands.build_settle(name, reply, workspace_id)
                for (name, workspace_id), reply in admitted
            )
        )


def enqueue_waiters(ledger, workspace, waiter_count):
    ledger.send_batch(
        *(
            commands.build_admit(f"waiter-{index:05}", workspace)
            for index in range(waiter_count + 1)
        )
    )


def iter_command_latencies(client, workspace):
    """Yield the mean ms of an admission and a settlement. The wait queue keeps its length."""
    while True:
        start_time = time.perf_counter()
        reply = client.send(commands.build_admit(make_random_id(), workspace))
        admit_seconds = time.perf_counter() - start_time
        holder = client.current(workspace).reserved_by
        admitted = convert_to_json(client.get(workspace, holder))
        start_time = time.perf_counter()
        settled = client.send(commands.build_settle(holder, admitted, workspace))
        yield 500 * (admit_seconds + time.perf_counter() - start_time)
        assert type(reply).__name__ in ("Admitted", "Waiting"), reply
        assert settled.committed_successor


def measure_growth(postgres, round_count):
    """a ledger of 1,000,000 facts, 100,000 of them in one workspace, against one of 1,000"""
    for dialect in harness.DIALECTS:
        with (
            harness.start_deployment(postgres, dialect) as small,
            harness.start_deployment(postgres, dialect) as large,
        ):
            for deployment in (small, large):
                deployment.ledger.send_batch(
                    *map(commands.build_open, (LARGE_WORKSPACE, "long", "short"))
                )
            fill_ledger(small.ledger, [LARGE_WORKSPACE], 333, make_random_id)
            large.ledger.send_batch(*map(commands.build_open, WORKSPACES))
            for make_id in islice(cycle(ID_GENERATORS.values()), 147):
                fill_ledger(large.ledger, WORKSPACES, 1, make_id)
                fill_ledger(large.ledger, [LARGE_WORKSPACE], 227, make_id)
            fact_count = large.ledger.execute_sql("SELECT count(*) FROM facts")[0][0]
            _measure_audits(large, dialect, fact_count)
            enqueue_waiters(large.ledger, "long", 9_999)  # Each new admission is the 10,000th.
            enqueue_waiters(small.ledger, "short", 10)
            targets = Settleq(large, WORKSPACES), Settleq(small, [])
            _measure_commands(dialect, round_count, *(target.client for target in targets))
            small.ledger.send_batch(*map(commands.build_open, WORKSPACES))
            for kind, make_id in ID_GENERATORS.items():
                rates = defaultdict(list)
                for _ in range(2 * round_count):
                    for name, target in zip(("large", "small"), targets, strict=True):
                        rates[name].append(measure_drain_rate(target, 1, make_id))
                harness.print_comparison(
                    f"{dialect}, draining 2,048 workspaces, {kind}", "commands/s", rates
                )


def _measure_commands(dialect, round_count, large, small):
    streams = {
        "large": iter_command_latencies(large, LARGE_WORKSPACE),
        "small": iter_command_latencies(small, LARGE_WORKSPACE),
        "10,000 waiting": iter_command_latencies(large, "long"),
        "10 waiting": iter_command_latencies(small, "short"),
    }
    times = defaultdict(list)
    for _ in range(4 * round_count):
        for name, stream in streams.items():
            times[name].append(median(next(stream) for _ in range(25)))
    for names in (("large", "small"), ("10,000 waiting", "10 waiting", "small")):
        harness.print_comparison(
            f"{dialect}, one command", "ms", {name: times[name] for name in names}
        )


def _measure_audits(deployment, dialect, fact_count):
    for command in ("verify", "rebuild"):
        if command == "rebuild":
            deployment.ledger.execute_sql("DELETE FROM heads")
        seconds, megabytes = harness.time_cli(deployment, command)
        print(
            f"{dialect}, {command} of {fact_count:,} facts:"
            f" {fact_count / seconds:,.0f}/s, {megabytes:.0f} MB"
        )


def measure_decoding(_, round_count):
    """decoding and checking a result of 1 MiB with 65,536 values"""
    shapes = {
        "strings": [f"item {index:08}" for index in range(65_535)],
        "numbers": [round(index * 1.000001 + 10**6, 6) for index in range(65_535)],
        "objects": [
            {"id": index, "name": f"the file {index}.py", "ok": True} for index in range(16_383)
        ],
        "one object": {f"k{index * 7919 % 65_537}": "text" for index in range(65_535)},
    }
    admitted = {"dispatch": "d"}
    for shape, result in shapes.items():
        command = commands.build_settle("op", admitted, kind="no_workspace_change", result=result)
        text = json.dumps(command).encode()
        assert decode_command(text).artifact
        times = defaultdict(list)
        for _ in range(10 * round_count):
            for name, function in (("settleq", decode_command), ("json.loads", json.loads)):
                times[name].append(1000 * harness.time_call(function, text))
        harness.print_comparison(
            f"{shape}, {len(decode_command(text).artifact):,} bytes", "ms", times
        )


def measure_memory(postgres, _):
    """a worker's memory"""
    for dialect in harness.DIALECTS:
        with harness.start_deployment(postgres, dialect) as deployment:
            worker = Settleq(deployment, WORKSPACES)
            (pid,) = worker.pids
            for index in range(245):
                name = f"op-{index:03}"
                admitted = worker.client.send_many(
                    commands.build_admit(name, workspace_id) for workspace_id in WORKSPACES
                )
                pairs = zip(WORKSPACES, map(convert_to_json, admitted), strict=True)
                worker.client.send_many(
                    commands.build_settle(name, reply, workspace_id)
                    for workspace_id, reply in pairs
                )
                if index in (24, 244):
                    print(
                        f"{dialect}, after {4096 * (index + 1):,} small:"
                        f" {harness.read_memory_megabytes(pid):.0f} MB"
                    )
            content = "x" * (8 * 1024 * 1024 - 200)
            with harness.suspend_processes([pid]):
                for workspace in WORKSPACES[:40]:
                    large_admission = commands.build_admit(
                        "big", workspace, args={"path": "a", "content": content}
                    )
                    enqueue_commands(
                        deployment.redis,
                        large_admission,
                        *[commands.build_get("big", workspace, input=True)] * 2,
                    )
            while deployment.redis.exists(QUEUE_KEY, "settleq:leases"):
                time.sleep(0.1)
            assert not deployment.ledger.list_dead_letters()
            print(
                f"{dialect}, peak with a backlog of 8 MiB:"
                f" {harness.read_memory_megabytes(pid, 'VmHWM'):.0f} MB"
            )
