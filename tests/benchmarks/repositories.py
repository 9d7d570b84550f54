"""Edits of real Git repositories."""

import fcntl
import multiprocessing
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from settleq import Client, Workspace
from tests.benchmarks import harness
from tests.support import commands
from tests.support.git import GIT_ENVIRONMENT, run_git
from tests.support.waiting import wait_until

AGENT_COUNT = 50
LAST_LINE = "# end\n"


def format_file_path(index):
    """Return a path in a tree with 50 files to a directory, and at most 50 subdirectories."""
    return f"p{index // 2500:02}/d{index // 50 % 50:02}/f{index % 50:02}.py"


def make_repository(path, file_count, *, checkout=False):
    path.mkdir()
    run_git(path, "init", "--quiet", "--initial-branch=main")
    stream = ["commit refs/heads/main\ncommitter t <t@example.invalid> 0 +0000\ndata 0\n"]
    for index in range(file_count):
        text = "".join(f"value_{line} = {index}\n" for line in range(40)) + LAST_LINE
        stream.append(f"M 100644 inline {format_file_path(index)}\ndata {len(text)}\n{text}\n")
    run_git(path, "fast-import", "--quiet", input="".join(stream).encode())
    run_git(path, "config", "gc.auto", "0")
    if checkout:
        run_git(path, "reset", "--quiet", "--hard")
    return path


def start_owner(deployment, file_count, name="app"):
    path = make_repository(deployment.directory / name, file_count)
    deployment.spawn("-m", "settleq", "owner", path)
    wait_until(lambda: deployment.redis.exists(f"settleq:owner:{name}"))
    return path


def create_settleq_editor(url):
    workspace = Workspace("app", Client(url, timeout=120))
    return lambda path, line: workspace.edit(path, LAST_LINE, line + LAST_LINE)


def create_git_editor(repository):
    def edit_file(path, line):
        with (repository / ".git/agents.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            file = repository / path
            file.write_text(file.read_text().replace(LAST_LINE, line + LAST_LINE))
            command = ["git", "-c", "core.fsync=all", "commit", "--quiet", "-m", "Edit", path]
            subprocess.run(command, cwd=repository, env=GIT_ENVIRONMENT, check=True)

    return edit_file


def measure_edit_rate(create_editor, target, edits_per_agent):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(AGENT_COUNT + 1)

    def run_agent(index):
        edit = create_editor(target)
        barrier.wait()
        for edit_index in range(edits_per_agent):
            edit(
                format_file_path((index * 40 + edit_index * 7) % 2000), f"# {index} {edit_index}\n"
            )
        barrier.wait()

    agents = [context.Process(target=run_agent, args=(index,)) for index in range(AGENT_COUNT)]
    for process in agents:
        process.start()
    barrier.wait()
    seconds = harness.time_call(barrier.wait, 300)
    for process in agents:
        process.join()
    return AGENT_COUNT * edits_per_agent / seconds


def measure_edits(postgres, round_count):
    """50 agents edit one repository of 2,000 files"""
    rates = defaultdict(list)
    # Just after many files are deleted, ext4 can be slow to create one, so each round's are kept.
    with ExitStack() as stack:
        for _ in range(round_count):
            deployment = stack.enter_context(harness.start_deployment(postgres))
            deployment.start_worker()
            served_repository = start_owner(deployment, 2000)
            rates["settleq"].append(
                measure_edit_rate(create_settleq_editor, deployment.redis_server.url, 20)
            )
            assert run_git(served_repository, "rev-list", "--count", "main..settleq/app") == str(
                AGENT_COUNT * 20
            )
            plain_repository = make_repository(deployment.directory / "plain", 2000, checkout=True)
            rates["git commit under flock"].append(
                measure_edit_rate(create_git_editor, plain_repository, 8)
            )
            deployment.close()
    harness.print_comparison("sqlite", "edits/s", rates)


def measure_repository_size(postgres, round_count):
    """one edit in a repository of 100,000 files, against one of 2,000"""
    sizes = {"large": 100_000, "small": 2000}
    with harness.start_deployment(postgres) as deployment:
        deployment.start_worker()
        for name, file_count in sizes.items():
            start_owner(deployment, file_count, name)
        client, times = deployment.create_client(), defaultdict(list)
        for batch in range(8 * round_count):
            for name, file_count in sizes.items():
                edit = Workspace(name, client).edit
                paths = [
                    format_file_path((25 * batch + edit_index) * 7919 % file_count)
                    for edit_index in range(25)
                ]
                times[name].append(
                    median(
                        1000 * harness.time_call(edit, path, LAST_LINE, f"#\n{LAST_LINE}")
                        for path in paths
                    )
                )
        harness.print_comparison("sqlite", "ms", times)


def measure_fairness(postgres, _):
    """one workspace's commands while 50 agents keep another busy"""
    with harness.start_deployment(postgres) as deployment, ExitStack() as stack:
        deployment.start_worker()
        start_owner(deployment, 2000)
        client = deployment.create_client()
        client.send(commands.build_open("quiet"))

        def iter_latencies(prefix):
            for index in range(200):
                time.sleep(0.005)
                yield 1000 * harness.time_call(
                    client.send, commands.build_cancel(f"{prefix}{index}", "quiet")
                )

        idle_latencies = sorted(iter_latencies("alone"))
        load_generator = multiprocessing.get_context("fork").Process(
            target=measure_edit_rate, args=(create_settleq_editor, deployment.redis_server.url, 40)
        )
        load_generator.start()
        stack.callback(load_generator.join)
        wait_until(lambda: client.current("app").waiting > 30)
        loaded_latencies = sorted(iter_latencies("beside"))
        assert client.current("app").waiting, "the load ended before the measurement"
        for title, index in (("p50", 100), ("p99", 198)):
            harness.print_comparison(
                title,
                "ms",
                {"under load": [loaded_latencies[index]], "alone": [idle_latencies[index]]},
            )
