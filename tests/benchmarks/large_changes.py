"""The largest changes, from the client's call to their commit."""

import multiprocessing
import os
import resource
from collections import defaultdict
from functools import cache

from settleq import Client, EntryUpdate, Workspace
from settleq.protocol.canonical_json import compute_blob_id
from settleq.protocol.entries import MAX_BLOB_BYTES, MAX_CHANGE_BYTES, MAX_CHANGED_FILES
from tests.benchmarks import harness
from tests.support.git import make_repository

FILE_MODE = 0o100644
SMALL_FILE_BYTES = MAX_CHANGE_BYTES // MAX_CHANGED_FILES
_get_random_bytes = cache(os.urandom)


def build_content(path, size):
    return path.encode() + _get_random_bytes(size)[len(path) :]


def write_files(workspace, paths, size):
    updates = [
        EntryUpdate(path, None, (FILE_MODE, compute_blob_id(build_content(path, size))), size)
        for path in paths
    ]
    return harness.time_call(
        workspace.apply_entries, updates, lambda _: (build_content(path, size) for path in paths)
    )


def write_small_files(workspace):
    paths = [f"one/directory/file-{number}.dat" for number in range(MAX_CHANGED_FILES)]
    return write_files(workspace, paths, SMALL_FILE_BYTES)


def move_small_files(workspace):
    updates = []
    for entry in workspace.list("one/directory").entries:
        state, new_path = (FILE_MODE, entry.id), entry.path.replace("one", "other")
        updates.append(EntryUpdate(entry.path, state, None))
        updates.append(EntryUpdate(new_path, None, state, source_path=entry.path))
    return harness.time_call(workspace.apply_entries, updates, list)


def delete_small_files(workspace):
    return harness.time_call(workspace.delete, "other", expect="any")


def write_large_file(workspace):
    return harness.time_call(workspace.write, "large", os.urandom(MAX_BLOB_BYTES))


def read_large_file(workspace):
    return harness.time_call(workspace.read_bytes, "large")


STEPS = {
    "Write 100,000 files of 1 GiB in one directory": write_small_files,
    "Move each of them": move_small_files,
    "Delete their directory": delete_small_files,
    "Write a file of 100 MiB": write_large_file,
    "Read it": read_large_file,
}


def run_step(redis_url, title):
    """Return the seconds of the step `title`, and the peak megabytes of this process."""
    with Client(redis_url, timeout=120) as client:
        seconds = STEPS[title](Workspace("app", client))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_steps(deployment):
    repository = make_repository(deployment.directory / "app", {"README": ""})
    pids = {"worker": deployment.start_worker().pid, "Redis": deployment.redis.info()["process_id"]}
    pids["owner"] = (
        deployment.spawn("-m", "settleq", "owner", repository).wait_for_log("Serving").pid
    )
    for title in STEPS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, megabytes = pool.apply(run_step, [deployment.redis_server.url, title])
        yield (title, "s"), "settleq", seconds
        memory_metric = f"{title}: peak memory so far", "MB"
        yield memory_metric, "client", megabytes
        for name, pid in pids.items():
            yield memory_metric, name, harness.read_memory_megabytes(pid, "VmHWM")


def measure_large_changes(postgres, round_count):
    """Time and peak memory of changes at the limits."""
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(round_count):
        with harness.start_deployment(postgres) as deployment:
            for metric, target, value in measure_steps(deployment):
                samples[metric][target].append(value)
    for (title, unit), samples_by_target in samples.items():
        harness.print_comparison(title, unit, samples_by_target)
