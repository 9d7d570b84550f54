"""Races between worker processes, which each claim one command and apply it at the same time."""

from collections import Counter

import pytest

from settleq.ledger import tables
from tests.support.commands import build_admit, build_cancel, build_get, build_open, make_object_id
from tests.support.failpoints import (
    CLEAN_REBUILD_MESSAGE,
    IS_LONG_CAMPAIGN,
    run_rebuild,
    run_worker,
)
from tests.support.ledger import build_queued_admissions, build_settlement, summarize_reply
from tests.support.rq_jobs import enqueue_commands, wait_for_reply

WORKER_COUNT = 4
WORKSPACE_IDS = [f"w{index}" for index in range(30 if IS_LONG_CAMPAIGN else 3)]
"""A test repeats its race once in each workspace."""


@pytest.fixture
def race_commands(deployment):
    """A function that applies one command in each worker concurrently, and returns the replies."""

    def race_commands(commands):
        job_ids = enqueue_commands(deployment.redis, *commands)
        assert len(job_ids) == WORKER_COUNT
        return [wait_for_reply(deployment.redis, job_id) for job_id in job_ids]

    workers = [
        deployment.spawn_function(run_worker, barrier_size=WORKER_COUNT, lease_ttl=600)
        for _ in range(WORKER_COUNT)
    ]
    yield race_commands
    assert [worker.count_log_matches("ERROR") for worker in workers] == [0] * WORKER_COUNT
    assert deployment.ledger.verify() == []


def count_replies(replies):
    return Counter(map(summarize_reply, replies))


def test_reservation_has_one_holder_when_commands_race(ledger, race_commands):
    for workspace_id in WORKSPACE_IDS:
        replies = race_commands([build_open(workspace_id)] * WORKER_COUNT)
        assert count_replies(replies) == {"opened": 1, "opened adopted": 3}
        head = replies[0]["head"]
        replies = race_commands(
            build_admit(operation_id, workspace_id, base=head) for operation_id in "abcd"
        )
        assert count_replies(replies) == {"admitted": 1, "refused busy": 3}
        replies = race_commands(build_admit(operation_id, workspace_id) for operation_id in "efgh")
        assert count_replies(replies) == {"waiting": 4}

        holder_ids = []
        while holder_id := ledger.send(build_get(None, workspace_id))["reserved_by"]:
            holder_ids.append(holder_id)
            settlement = build_settlement(ledger, holder_id, workspace_id)
            replies = race_commands([settlement] * WORKER_COUNT)
            assert count_replies(replies) == {"settled": 1, "settled adopted": 3}
            assert {reply["base"]["revision"] for reply in replies} == {len(holder_ids)}
        assert sorted(holder_ids[1:]) == list("efgh")
    assert ledger.list_dead_letters() == []


def test_operation_id_binds_to_one_body_when_two_bodies_race(ledger, race_commands):
    for workspace_id in WORKSPACE_IDS:
        ledger.send(build_open(workspace_id))
        actors = "xyxy"
        replies = race_commands(build_admit("a", workspace_id, actor=actor) for actor in actors)
        assert count_replies(replies) == {
            "admitted": 1,
            "admitted adopted": 1,
            "rejected conflict": 2,
        }
        recorded_actor = ledger.send(build_get("a", workspace_id, input=True))["input"]["actor"]
        assert ["dispatch" in reply for reply in replies] == [
            actor == recorded_actor for actor in actors
        ]

        commit_ids = [make_object_id(seed) for seed in "xyxy"]
        replies = race_commands(
            build_settlement(ledger, "a", workspace_id, commit=commit_id)
            for commit_id in commit_ids
        )
        assert count_replies(replies) == {
            "settled": 1,
            "settled adopted": 1,
            "rejected conflict": 2,
        }
        head = ledger.send(build_get(None, workspace_id))["head"]
        assert head["revision"] == 2
        assert [reply.get("committed_successor") for reply in replies] == [
            head if commit_id == head["commit"] else None for commit_id in commit_ids
        ]
    delivery_counts = [dead_letter.count for dead_letter in ledger.list_dead_letters()]
    assert delivery_counts == [2, 2] * len(WORKSPACE_IDS)


def test_cancel_reports_final_status_when_racing_with_grant(ledger, race_commands):
    for index, workspace_id in enumerate(WORKSPACE_IDS):
        ledger.send_batch(*build_queued_admissions("abc", workspace_id))
        commands = [
            build_settlement(ledger, "a", workspace_id),
            build_cancel("b", workspace_id),
        ] * 2
        if index % 2 == 0:
            commands.reverse()
        cancel_statuses = {
            reply["status"]
            for command, reply in zip(commands, race_commands(commands), strict=True)
            if command["type"] == "cancel"
        }
        reply_b, reply_c = ledger.send_batch(
            build_get("b", workspace_id), build_get("c", workspace_id)
        )
        assert (reply_b["status"], reply_b.get("cancel_requested"), reply_c["status"]) in [
            ("refused", None, "admitted"),
            ("admitted", True, "waiting"),
        ]
        assert cancel_statuses == {reply_b["status"]}
    assert ledger.list_dead_letters() == []


def test_rebuild_finds_no_corruption_when_workspace_is_being_written(
    deployment, ledger, race_commands
):
    round_count = 3 * len(WORKSPACE_IDS)
    ledger.send_batch(*build_queued_admissions(["0", "1"]))
    rebuild = deployment.spawn_function(run_rebuild, repeat=True)
    rebuild.wait_for_log(CLEAN_REBUILD_MESSAGE)
    for index in range(round_count):
        commands = [build_settlement(ledger, str(index)), build_admit(str(index + 2))]
        assert not any(reply["status"] == "rejected" for reply in race_commands(commands * 2))
    rebuild.wait_for_log(
        CLEAN_REBUILD_MESSAGE, rebuild.count_log_matches(CLEAN_REBUILD_MESSAGE) + 1
    )
    complete_lines = rebuild.log.read_text().split("\n")[:-1]
    assert [line for line in complete_lines if CLEAN_REBUILD_MESSAGE not in line] == []
    assert ledger.send(build_get())["head"]["revision"] == 1 + round_count


def test_rebuild_writes_no_stale_rows_when_its_snapshot_is_outdated(
    deployment, ledger, race_commands
):
    for workspace_id in WORKSPACE_IDS[:20]:
        ledger.send_batch(*build_queued_admissions("abc", workspace_id))
        settlements = [build_settlement(ledger, "a", workspace_id)] * WORKER_COUNT
        for table in tables.PROJECTIONS:
            ledger.execute_sql(f"DELETE FROM {table.name} WHERE workspace = :id", id=workspace_id)
        stopped_rebuild = deployment.spawn_function(run_rebuild, stop_before_repair=True)
        stopped_rebuild.wait_until_stopped()
        assert count_replies(race_commands(settlements)) == {"rejected corrupt": WORKER_COUNT}
        assert ledger.rebuild() == []
        assert count_replies(race_commands(settlements)) == {"settled": 1, "settled adopted": 3}

        commands = [
            build_settlement(ledger, "b", workspace_id),
            *(build_admit(operation_id, workspace_id) for operation_id in "def"),
        ]
        stopped_rebuild.resume()
        assert count_replies(race_commands(commands)) == {"settled": 1, "waiting": 3}
        assert stopped_rebuild.wait_for_exit().count_log_matches(CLEAN_REBUILD_MESSAGE)
        state = ledger.send(build_get(None, workspace_id))
        assert (state["head"]["revision"], state["reserved_by"], state["waiting"]) == (3, "c", 3)
    assert ledger.list_dead_letters() == []
