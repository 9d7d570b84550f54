"""A checkout's commands against Git's own."""

import shutil
from collections import defaultdict

from tests.benchmarks import harness
from tests.benchmarks.repositories import format_file_path, start_owner
from tests.support.git import run_git

FILE_COUNT = 100_000


def measure_checkouts_against_git(postgres, round_count):
    """checkout against `git clone`, and submit against `git commit`, on 100,000 files"""
    checkout_times, submit_times = defaultdict(list), defaultdict(list)
    with harness.start_deployment(postgres) as deployment:
        deployment.start_worker()
        url = start_owner(deployment, FILE_COUNT).as_uri()

        def time_cli(*arguments):
            return harness.time_cli(deployment, *arguments)[0]

        for index in range(round_count):
            root, clone = deployment.directory / "checkout", deployment.directory / "clone"
            checkout_times["settleq checkout"].append(time_cli("checkout", "app", root))
            checkout_times["git clone --depth 1"].append(
                harness.time_call(run_git, deployment.directory, "clone", "--depth=1", url, clone)
            )
            start_up_time = time_cli("read", "app", format_file_path(0))
            for directory in (root, clone):
                (directory / format_file_path(3)).write_text(f"changed {index}\n")
            submit_times["submit, less start-up"].append(time_cli("submit", root) - start_up_time)
            submit_times["git add and commit"].append(
                harness.time_call(run_git, clone, "add", "--all")
                + harness.time_call(run_git, clone, "commit", "--message", "Change")
            )
            for directory in (root, clone):
                shutil.rmtree(directory)
    harness.print_comparison("A new checkout (target: ratio 1.5)", "s", checkout_times)
    harness.print_comparison("One changed file (target: ratio 2)", "s", submit_times)
