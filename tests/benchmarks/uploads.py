"""The upload and the download of the largest change."""

import multiprocessing
import os
import time
from collections import defaultdict

import msgspec

from settleq import Client
from settleq.broker.transport import run_sync
from settleq.client.uploads import iter_upload, send_upload
from tests.benchmarks import harness
from tests.support.commands import build_admit, build_open
from tests.support.ledger import build_settlement

MEBIBYTE = 1024 * 1024
UPLOAD_MEBIBYTES = 1024


def transfer_content(redis_url):
    """Upload, admit and download random content. Return both durations and the peak megabytes."""
    block = os.urandom(MEBIBYTE - 8)
    pieces = (index.to_bytes(8) + block for index in range(UPLOAD_MEBIBYTES))
    with Client(redis_url, timeout=120) as client:
        start_time = time.perf_counter()
        upload = run_sync(send_upload(client.session, "w", "large", pieces, client.timeout))
        upload_seconds = time.perf_counter() - start_time
        client.send(
            build_admit("large", tool="Apply", args={"upload": msgspec.to_builtins(upload)})
        )
        download_seconds = harness.time_call(
            sum, map(len, iter_upload(client, "w", "large", upload))
        )
    return upload_seconds, download_seconds, harness.read_memory_megabytes(os.getpid(), "VmHWM")


def measure_transfer(deployment):
    """Return the measurements of one transfer, during which another workspace is read."""
    deployment.ledger.send_batch(build_open(), build_open("other"))
    pids = {"worker": deployment.start_worker().pid, "Redis": deployment.redis.info()["process_id"]}
    latencies = []
    with multiprocessing.get_context("spawn").Pool(1) as pool, deployment.create_client() as client:
        transfer = pool.apply_async(transfer_content, [deployment.redis_server.url])
        while not transfer.ready():
            latencies.append(harness.time_call(client.current, "other"))
            transfer.wait(0.1)
        upload_seconds, download_seconds, client_megabytes = transfer.get()
    if deployment.ledger.url.startswith("postgresql"):
        query = (
            "SELECT pid FROM pg_stat_activity"
            " WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        pids["PostgreSQL session"] = deployment.ledger.execute_sql(query)[0][0]
    deployment.ledger.send(build_settlement(deployment.ledger, "large"))
    _, verify_megabytes = harness.time_cli(deployment, "verify")
    _, erase_megabytes = harness.time_cli(deployment, "erase", "w", "large")
    return {
        ("Upload", "MiB/s"): UPLOAD_MEBIBYTES / upload_seconds,
        ("Download", "MiB/s"): UPLOAD_MEBIBYTES / download_seconds,
        ("Slowest command of another workspace", "ms"): 1000 * max(latencies),
        ("Peak memory of the client", "MB"): client_megabytes,
        ("Peak memory of verify", "MB"): verify_megabytes,
        ("Peak memory of erase", "MB"): erase_megabytes,
    } | {
        (f"Peak memory of {name}", "MB"): harness.read_memory_megabytes(pid, "VmHWM")
        for name, pid in pids.items()
    }


def measure_uploads(postgres, round_count):
    """Speed and peak memory of a 1 GiB upload and its download."""
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(round_count):
        for dialect in harness.DIALECTS:
            with harness.start_deployment(postgres, dialect) as deployment:
                for metric, value in measure_transfer(deployment).items():
                    samples[metric][dialect].append(value)
    for (title, unit), samples_by_dialect in samples.items():
        harness.print_comparison(title, unit, samples_by_dialect)
