"""The run-once operation, against a real worker."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta
from uuid import uuid4

import pytest

from settleq import (
    ArgumentError,
    Candidate,
    NoEffectError,
    Operation,
    OperationStateError,
    OutcomeUnknownError,
    RefusedError,
    Unchanged,
    UnsettledError,
    Write,
)
from settleq.broker.run_lease import RunLease
from tests.support import commands
from tests.support.deployment import Deployment
from tests.support.ledger import LedgerHarness
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

TOOL = Write("a.txt", "A")
CANDIDATE = Candidate("c" * 40, "d" * 40)
NO_EFFECT_ERROR = NoEffectError("full", "The disk is full.")
CYCLIC_LIST = []
CYCLIC_LIST.append(CYCLIC_LIST)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("operations")
    with (
        RedisServer() as redis_server,
        closing(LedgerHarness(f"sqlite:///{directory}/ledger.db")) as ledger,
        closing(Deployment(redis_server, ledger, directory)) as deployment,
    ):
        deployment.start_worker()
        yield deployment


@pytest.fixture
def client(deployment):
    with deployment.create_client() as client:
        yield client


@pytest.fixture
def workspace_id(client):
    workspace_id = uuid4().hex
    client.open(workspace_id, repository="r", commit="a" * 40, tree="b" * 40)
    return workspace_id


@pytest.fixture
def operation(client, workspace_id):
    return Operation.admit(client, workspace_id, "op", TOOL, max_result_bytes=1024)


def raise_error(error):
    raise error


def fail_if_called(work):
    pytest.fail("the transform ran")


def test_operation_runs_once_and_is_invalid_afterwards(operation):
    captured_work = []

    def transform(work):
        captured_work.append(work)
        assert (operation.state, work.admission.args) == ("running", TOOL)
        with pytest.raises(OperationStateError):
            operation.run(fail_if_called)
        return CANDIDATE

    with operation:
        assert operation.state == "open"
        assert operation.run(transform).committed_successor.commit == CANDIDATE.commit
        assert (operation.state, operation.won) == ("settled", True)
    assert operation.state == "closed"
    (work,) = captured_work
    with pytest.raises(OperationStateError):
        operation.run(fail_if_called)
    with pytest.raises(OperationStateError):
        _ = work.admitted
    with pytest.raises(OperationStateError):
        work.spawn(int)


def test_run_releases_without_moving_head_when_unchanged_or_no_effect(
    client, workspace_id, operation
):
    settled = operation.run(lambda work: Unchanged(7))
    assert (settled.kind, settled.result, operation.won) == ("no_workspace_change", 7, False)
    settled = Operation.admit(client, workspace_id, "next", TOOL, max_result_bytes=1024).run(
        lambda work: work.spawn(raise_error, NoEffectError("full", "\x01" * 5000)).result()
    )
    assert (settled.kind, settled.result["code"]) == ("operation_failed_no_effect", "full")
    assert client.head(workspace_id).revision == 1
    assert client.current(workspace_id).reserved_by is None


INVALID_RESULTS = {
    "nan": float("nan"),
    "cycle": CYCLIC_LIST,
    "integer_key": {1: 2},
    "set": {1},
    "bytes": b"",
    "lone_surrogate": "\ud800",
    "too_large": "é" * 600,
    "huge_integer": 10**5000,
}
UNCERTAIN_TRANSFORMS = {
    "raises": lambda work: raise_error(OSError("secret")),
    "returns_none": lambda work: None,
    "invalid_commit_id": lambda work: Candidate("not an id", "d" * 40),
    "candidate_is_base": lambda work: Candidate("a" * 40, "b" * 40),
    "task_raises": lambda work: work.spawn(raise_error, OSError("secret")) and CANDIDATE,
    "task_raises_and_transform_has_no_effect": lambda work: (
        work.spawn(raise_error, OSError()) and raise_error(NO_EFFECT_ERROR)
    ),
    "task_has_no_effect_and_transform_succeeds": lambda work: (
        work.spawn(raise_error, NO_EFFECT_ERROR) and CANDIDATE
    ),
    "task_has_no_effect_and_transform_raises": lambda work: (
        work.spawn(raise_error, NO_EFFECT_ERROR) and raise_error(OSError())
    ),
    **{
        f"result_{case_id}": lambda work, result=result: Unchanged(result)
        for case_id, result in INVALID_RESULTS.items()
    },
}


@pytest.mark.parametrize("transform", UNCERTAIN_TRANSFORMS.values(), ids=UNCERTAIN_TRANSFORMS)
def test_run_keeps_reservation_when_effect_is_uncertain(client, workspace_id, operation, transform):
    with pytest.raises(UnsettledError, match="settleq recover") as error_info, operation:
        operation.run(transform)
    assert "secret" not in str(error_info.value)
    assert (operation.state, client.current(workspace_id).reserved_by) == ("unsettled", "op")
    assert Operation(client, workspace_id, "op").run(lambda work: CANDIDATE).kind == "successor"


def test_run_keeps_reservation_when_transform_is_interrupted(client, workspace_id, operation):
    with pytest.raises(KeyboardInterrupt), operation:
        operation.run(lambda work: raise_error(KeyboardInterrupt()))
    assert (operation.state, client.current(workspace_id).reserved_by) == ("unsettled", "op")


def test_run_joins_nested_tasks_before_settlement(client, workspace_id, operation):
    transform_returning, holder_ids = threading.Event(), []

    def record_holder(work, remaining_depth):
        transform_returning.wait(30)
        holder_ids.append(client.current(workspace_id).reserved_by)
        if remaining_depth:
            work.spawn(record_holder, work, remaining_depth - 1)

    def transform(work):
        work.spawn(record_holder, work, 4)
        transform_returning.set()
        return Unchanged(holder_ids)

    assert operation.run(transform).result == ["op"] * 5


def test_run_copies_result_before_sending(client, operation, monkeypatch):
    result, original_settle = {"items": [1]}, client.settle

    def mutate_and_settle(*arguments, **options):
        result["items"].append(2)
        return original_settle(*arguments, **options)

    monkeypatch.setattr(client, "settle", mutate_and_settle)
    assert operation.run(lambda work: Unchanged(result)).result == {"items": [1]}


@pytest.mark.parametrize(
    ("second_commit", "expected_winner_count"),
    [("e" * 40, 1), (CANDIDATE.commit, 2)],
    ids=["different_commits", "same_commit"],
)
def test_concurrent_runs_return_one_settlement_when_lease_is_lost(
    client, workspace_id, operation, second_commit, expected_winner_count, monkeypatch
):
    monkeypatch.setattr(RunLease, "try_acquire", lambda lease: True)
    barrier = threading.Barrier(2, timeout=30)
    handles = [operation, Operation(client, workspace_id, "op")]

    def run_handle(handle, commit):
        return handle.run(lambda work: Candidate(commit, "d" * 40, barrier.wait()))

    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(run_handle, handles, [CANDIDATE.commit, second_commit])
    assert first.committed_successor == second.committed_successor == client.head(workspace_id)
    assert first.result == second.result
    assert sum(handle.won for handle in handles) == expected_winner_count
    retry = Operation.admit(client, workspace_id, "op", TOOL, max_result_bytes=1024)
    assert retry.run(fail_if_called).result == first.result


def test_run_skips_transform_when_cancelled_after_grant(client, workspace_id, operation):
    client.cancel(workspace_id, "op")
    assert operation.run(fail_if_called).result["code"] == "cancelled"
    assert client.current(workspace_id).reserved_by is None


def test_admit_releases_grant_when_interrupted(client, workspace_id, monkeypatch):
    original_admit = client.admit

    def admit_and_interrupt(*arguments, **options):
        original_admit(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(client, "admit", admit_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Operation.admit(client, workspace_id, "op", TOOL)
    assert client.get(workspace_id, "op").result["code"] == "cancelled"


def test_run_skips_transform_when_deadline_has_passed(client, workspace_id):
    # On a slow machine, a short deadline passes before the grant and the admission is refused.
    for timeout in (0.1, 0.5, 2, 10):
        operation_id, deadline = f"op-{timeout}", commands.make_deadline(timeout)
        client.send(commands.build_admit(operation_id, workspace_id, deadline=deadline))
        if client.current(workspace_id).reserved_by == operation_id:
            break
    wait_until(lambda: commands.make_deadline(0) > deadline)
    settled = Operation(client, workspace_id, operation_id).run(fail_if_called)
    assert settled.result["code"] == "expired"


def test_run_ignores_local_clock_when_it_is_ahead(client, workspace_id, operation, monkeypatch):
    class FutureDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=1)

    monkeypatch.setattr("settleq.owner.operation.datetime", FutureDatetime, raising=False)
    assert operation.run(lambda work: CANDIDATE).kind == "successor"


def test_operation_rejects_arguments_of_wrong_type(client, workspace_id, operation):
    for parameter, call in {
        "client": lambda: Operation(None, workspace_id, "op"),
        "workspace": lambda: Operation(client, b"w", "op"),
        "operation": lambda: Operation.admit(client, workspace_id, 1, TOOL),
        "transform": lambda: operation.run(CANDIDATE),
    }.items():
        with pytest.raises(ArgumentError, match=f"`{parameter}` must be"):
            call()
    assert operation.run(lambda work: CANDIDATE).kind == "successor"


def test_only_holder_runs_and_close_releases_it_when_never_run(client, workspace_id, operation):
    client.admit(workspace_id, "next", TOOL, wait=False)
    with pytest.raises(OperationStateError, match="waiting"):
        Operation(client, workspace_id, "next").run(fail_if_called)
    with pytest.raises(RefusedError, match="busy"):
        Operation.admit(client, workspace_id, "with-base", TOOL, base=client.head(workspace_id))
    operation.close()
    assert client.get(workspace_id, "op").kind == "operation_failed_no_effect"
    assert client.current(workspace_id).reserved_by == "next"


@pytest.mark.parametrize("error_type", [OutcomeUnknownError, OSError, NoEffectError])
def test_run_sends_no_second_outcome_when_error_follows_commit(
    client, workspace_id, operation, error_type, monkeypatch
):
    original_settle, settlements = client.settle, []

    def settle_and_raise(*arguments, **options):
        settlements.append(original_settle(*arguments, **options))
        raise error_type("after", "the commit")

    monkeypatch.setattr(client, "settle", settle_and_raise)
    with pytest.raises(error_type), operation:
        operation.run(lambda work: CANDIDATE)
    assert [settled.kind for settled in settlements] == ["successor"]
    assert client.get(workspace_id, "op").kind == "successor"
