"""The cost of Git's attributes for one write."""

from collections import defaultdict
from statistics import median

from settleq import Client, Workspace
from tests.benchmarks import harness, repositories

WRITE_COUNT = 200
CASES = {
    "no attributes": ("", "\n"),
    "text=auto, LF": ("* text=auto\n", "\n"),
    "text=auto, CRLF": ("* text=auto\n", "\r\n"),
}


def measure_attributes(postgres, round_count):
    """One agent writes files, whose line endings Git keeps or converts"""
    latencies = defaultdict(list)
    for _ in range(round_count):
        with harness.start_deployment(postgres) as deployment:
            deployment.start_worker()
            repositories.start_owner(deployment, 2000)
            with Client(deployment.redis_server.url) as client:
                workspace = Workspace("app", client)
                for name, (rules, line_ending) in CASES.items():
                    workspace.write(".gitattributes", rules, expect="any")
                    texts = (f"{index}{line_ending}" * 40 for index in range(WRITE_COUNT))
                    seconds = median(
                        harness.time_call(workspace.write, "a.txt", text, expect="any")
                        for text in texts
                    )
                    latencies[name].append(seconds * 1000)
    harness.print_comparison("sqlite", "ms", latencies)
