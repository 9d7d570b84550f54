import msgspec
import pytest

from settleq import Operation, Unchanged
from settleq.admin.status import fetch_status, find_queue_problem
from settleq.broker.status import QueueStatus
from settleq.ledger.views import workspaces
from settleq.protocol.errors import RejectedError
from settleq.settings import Settings
from tests.support.commands import (
    build_admit,
    build_admit_stored,
    build_open,
    build_pause,
    build_store,
    build_write,
)
from tests.support.ledger import (
    build_queued_admissions,
    make_artifact_key,
    shift_clock,
    use_artifact_keys,
)

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])

GIT_REPOSITORY_ID = f"git-{'a' * 24}"
TOKEN = f"ghp_{'x' * 36}"


def fetch_workspace(settings, workspace_id="w"):
    (workspace,) = fetch_status(settings, workspace_id).workspaces
    return workspace


@sqlite_only
def test_status_report_encodes_to_the_public_json_keys(settings, ledger):
    ledger.send_batch(build_open(), build_pause("p"), build_open("x"))
    report = msgspec.to_builtins(fetch_status(settings, "w"))
    assert " ".join(report) == "outages queue workspaces dead_letters"
    assert " ".join(report["queue"]) == "name depth age_seconds workers suspended problem"
    (workspace,) = report["workspaces"]
    assert " ".join(workspace) == (
        "workspace head holder held_seconds paused waiting damage repository held_by waiters"
        " owner drift problem owner_state"
    )
    assert " ".join(workspace["held_by"]) == "operation kind seconds actor actor_unavailable"
    assert workspace["problem"].startswith("It is paused.")
    with pytest.raises(RejectedError, match="unknown_workspace"):
        fetch_status(settings, "missing")


def test_fetch_status_reports_queue_when_database_is_unreachable(redis_server, tmp_path):
    report = fetch_status(Settings(redis_server.url, f"postgresql:///db?host={tmp_path}"))
    (outage,) = report.outages
    assert "database is unavailable" in outage
    assert (report.queue.depth, report.workspaces) == (0, ())


@pytest.mark.parametrize(
    ("age_seconds", "worker_count", "is_suspended", "fragment"),
    [(0, 0, True, "suspended"), (11, 0, False, "No worker"), (11, 1, False, "behind")],
)
def test_find_queue_problem_names_first_cause(age_seconds, worker_count, is_suspended, fragment):
    assert fragment in find_queue_problem(
        QueueStatus("settleq", 1, age_seconds, worker_count, is_suspended)
    )


def test_find_queue_problem_returns_none_when_nothing_blocks():
    assert find_queue_problem(QueueStatus("settleq", 1, 9, 1, False)) is None


@sqlite_only
@pytest.mark.parametrize("repository_id", ["notes", "git-mirror"])
def test_fetch_status_suggests_recover_only_when_own_storage_holder_is_overdue(
    settings, ledger, repository_id
):
    for workspace_id, shift_seconds in [("new", 0), ("slow", -60), ("overdue", -600)]:
        shift_clock(ledger, shift_seconds)
        ledger.send_batch(
            build_open(workspace_id, repository=repository_id), build_admit("a", workspace_id)
        )
    new, overdue, slow = fetch_status(settings).workspaces
    assert (new.owner_state, new.problem) == ("own_storage", None)
    assert slow.problem is None
    assert "If that has died, run the operation again, or end it with" in overdue.problem


@sqlite_only
def test_fetch_status_reports_no_problem_when_overdue_holder_has_a_live_run(
    settings, client, ledger
):
    shift_clock(ledger, -600)
    ledger.send_batch(*build_queued_admissions("a"))
    assert "settleq recover" in fetch_workspace(settings).problem
    with Operation(client, "w", "a") as operation:
        settled = operation.run(lambda _: Unchanged({"problem": fetch_workspace(settings).problem}))
    assert settled.result == {"problem": None}


@sqlite_only
def test_fetch_status_reports_stopped_git_owner_only_when_redis_is_reachable(
    settings, ledger, redis_server
):
    workspace_ids = "held", "idle", "paused"
    ledger.send_batch(*(build_open(name, repository=GIT_REPOSITORY_ID) for name in workspace_ids))
    ledger.send_batch(build_admit("a", "held"), build_pause("p", "paused"))
    for workspace in fetch_status(settings).workspaces:
        assert workspace.owner_state == "stopped"
        assert workspace.problem.startswith("No Git owner is serving it")
        assert "recover" not in workspace.problem
        assert ("It is paused" in workspace.problem) == workspace.is_paused

    redis_server.stop()
    for workspace in fetch_status(settings).workspaces:
        assert workspace.owner_state == "unknown"
        assert "owner" not in (workspace.problem or "")


def test_fetch_status_describes_holder_and_waiters_in_order(settings, ledger):
    shift_clock(ledger, -200)
    *_, stored = ledger.send_batch(
        build_open(), build_admit("z", actor="Ada (review): 7"), build_store("s") | {"actor": "Bob"}
    )
    shift_clock(ledger, 100)
    ledger.send_batch(
        build_pause("y", actor=f"bot {TOKEN}"),
        build_admit_stored("x", stored["stored"]),
        build_admit("w", actor=TOKEN),
        build_write("v", "large " * 20_000, actor="Eve", message="Why"),
        build_write("u", " by nobody: " * 20_000),
        build_admit("t"),
    )
    workspace = fetch_workspace(settings)
    operations = workspace.held_by, *workspace.waiters
    assert [(item.operation_id, item.kind, item.actor) for item in operations] == [
        ("z", "edit", "Ada (review): 7"),
        ("y", "pause", "bot ghp_[redacted]"),
        ("x", "edit", "Bob"),
        ("w", "edit", "ghp_[redacted]"),
        ("v", "edit", "Eve"),
        ("u", "edit", None),
        ("t", "edit", None),
    ]
    assert workspace.held_by.seconds > workspace.waiters[0].seconds >= 100


@sqlite_only
def test_fetch_status_explains_missing_actor_when_input_is_unreadable(settings, ledger):
    ledger.send_batch(*build_queued_admissions("a", actor="Ada"))
    ledger.execute_unchecked_sql("UPDATE artifacts SET body = NULL")
    use_artifact_keys(ledger, make_artifact_key("lost"))
    ledger.send(build_admit("b", actor="Bob"))
    workspace = fetch_workspace(settings)
    (waiter,) = workspace.waiters
    assert (workspace.held_by.actor, waiter.actor) == (None, None)
    assert workspace.held_by.actor_unavailable == "it is missing"
    assert "lost" in waiter.actor_unavailable


@sqlite_only
def test_fetch_status_limits_waiters_per_workspace_and_in_total(settings, ledger):
    workspace_count = workspaces.MAX_LISTED_WAITERS // 10 + 1
    for index in range(workspace_count):
        ledger.send_batch(*build_queued_admissions("abcdefghijkl", f"w{index:03}"))
    *listed, last = fetch_status(settings).workspaces
    assert {len(workspace.waiters) for workspace in listed} == {10}
    assert (last.held_by.operation_id, last.waiters, last.waiting_count) == ("a", (), 11)
    assert len(fetch_workspace(settings, last.workspace_id).waiters) == 11


@sqlite_only
def test_fetch_status_reports_corruption_when_listed_waiter_is_missing(settings, ledger):
    ledger.send_batch(*build_queued_admissions("abcdef"))
    ledger.execute_sql("DELETE FROM lines WHERE operation = 'd'")
    assert "operation d is missing" in fetch_workspace(settings).problem
