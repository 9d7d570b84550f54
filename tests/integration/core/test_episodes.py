"""Episodes under concurrent processes, and in the ledger's listing."""

import json
import multiprocessing
import os

from settleq.ledger.views.episodes import iter_episodes
from tests.integration.core.concurrent_sender import send_at_barrier
from tests.support.commands import build_open, build_transition
from tests.support.ledger import summarize_reply
from tests.support.processes import ForkedProcess
from tests.unit.core.test_episodes import create_detached_episodes


def test_close_is_recorded_once_when_twenty_processes_race(ledger, tmp_path):
    ledger.send_batch(build_open(), build_transition("open"))
    process_count = 20
    barrier = multiprocessing.get_context("forkserver").Barrier(process_count)
    processes = []
    try:
        for index in range(process_count):
            arguments = ledger.url, barrier, build_transition("close", str(index))
            output_path, error_path = tmp_path / f"{index}.json", tmp_path / f"{index}.log"
            processes.append(
                ForkedProcess(
                    send_at_barrier, arguments, dict(os.environ), output_path, stderr=error_path
                )
            )
        for index, process in enumerate(processes):
            assert process.wait(120) == 0, (tmp_path / f"{index}.log").read_text()
    finally:
        for process in processes:
            process.kill()
    replies = [json.loads(process.log.read_text()) for process in processes]
    assert sorted(map(summarize_reply, replies)) == ["already_closed"] * 19 + ["episode"]
    assert all(reply["episode"] == replies[0]["episode"] for reply in replies)
    assert ledger.execute_sql("SELECT count(*) FROM facts") == [(3,)]


def test_iter_episodes_counts_edit_and_checkpoint_as_activity_but_not_detach(runner):
    create_detached_episodes(runner)
    assert [
        (summary.episode.id, summary.edit_count, summary.freshness)
        for summary in iter_episodes(runner.ledger.database, "w")
    ] == [
        ("Idle", 0, "stale"),
        ("checkpoint", 0, "fresh"),
        ("edit", 1, "fresh"),
        ("failure", 0, "stale"),
    ]
