"""Run the benchmarks: `compose/local bench [--rounds N] [NAME...]`."""

import argparse

from tests.benchmarks import (
    attributes,
    checkouts,
    interfaces,
    large_changes,
    ledgers,
    queues,
    repositories,
    sync,
    uploads,
)
from tests.support.servers import PostgresServer

BENCHMARKS = {
    "drain": queues.measure_drain,
    "latency": queues.measure_latency,
    "workers": queues.measure_worker_scaling,
    "enqueueing": queues.measure_enqueueing,
    "edits": repositories.measure_edits,
    "repository_size": repositories.measure_repository_size,
    "attributes": attributes.measure_attributes,
    "fairness": repositories.measure_fairness,
    "decoding": ledgers.measure_decoding,
    "growth": ledgers.measure_growth,
    "memory": ledgers.measure_memory,
    "uploads": uploads.measure_uploads,
    "large_changes": large_changes.measure_large_changes,
    "command_line": interfaces.measure_command_line,
    "files": interfaces.measure_file_calls,
    "checkouts": interfaces.measure_checkouts,
    "checkouts_and_git": checkouts.measure_checkouts_against_git,
    "sync": sync.measure_sync,
}

parser = argparse.ArgumentParser(prog="compose/local bench")
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
if unknown_names := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"no benchmark is named {min(unknown_names)}")

with PostgresServer() as postgres:
    for name in arguments.names or BENCHMARKS:
        print(f"\n## {name}: {BENCHMARKS[name].__doc__}", flush=True)
        BENCHMARKS[name](postgres, arguments.rounds)
