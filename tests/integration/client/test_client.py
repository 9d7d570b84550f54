"""The client, against real workers or against a manual one that the test steps."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from enum import StrEnum
from uuid import uuid4

import pytest

import settleq
from settleq import AsyncClient, Client, File, NoChange, Patch, Workspace, Write
from settleq.broker.consumer import Consumer
from settleq.client.session import Session
from settleq.protocol.commands import Get
from settleq.protocol.decoding import decode_command
from tests.support.commands import (
    KEYS,
    build_admit,
    build_get,
    build_open,
    build_settle,
    make_object_id,
)
from tests.support.poll_intervals import shorten_client_poll_intervals
from tests.support.rq_jobs import QUEUE_KEY, list_queued_jobs
from tests.support.waiting import wait_until

WRITE = Write("a.txt", "text")
BASELINE = {
    "repository": "repo",
    "commit": make_object_id("c"),
    "tree": make_object_id("t"),
}
LONG_CANCEL_TIMEOUT = 30
"""For tests in which a worker confirms the cancellation, however slow the machine."""
SHORT_CANCEL_TIMEOUT = 0.1
"""For tests in which no worker does."""
both_databases = pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture(autouse=True)
def _shorten_poll_intervals(monkeypatch):
    shorten_client_poll_intervals(monkeypatch.setattr)


@pytest.fixture
def client(deployment):
    with deployment.create_client() as client:
        client.session.cancel_timeout = LONG_CANCEL_TIMEOUT
        yield client


@pytest.fixture
def run_in_background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@pytest.fixture
def holder(ledger):
    """The admission that makes others wait."""
    return ledger.send_batch(build_open(), build_admit("holder"))[1]


class ManualWorker:
    def __init__(self, deployment):
        self.consumer = Consumer(deployment.redis, "settleq", "hand", 600)
        self.ledger = deployment.ledger.instance

    def claim_command(self):
        return wait_until(lambda: self.consumer.claim_jobs(1).jobs)[0].decode_command_text()

    def reply_to(self, text):
        assert self.consumer.send_replies(self.ledger.apply_batch([decode_command(text)]))
        return json.loads(text)

    def process_command(self):
        return self.reply_to(self.claim_command())


@pytest.fixture
def manual_worker(deployment):
    return ManualWorker(deployment)


def get_status(ledger, operation):
    reply = ledger.send(build_get(operation))
    return reply.get("code", reply["status"])


def wait_for_lost_job_checks(redis):
    """Wait until the client has checked whether its job is lost, and had time to resend it."""

    def count_checks():
        return redis.info("commandstats").get("cmdstat_xrange", {}).get("calls", 0)

    initial_count = count_checks()
    wait_until(lambda: count_checks() >= initial_count + 3)


@both_databases
def test_client_covers_operation_lifecycle(deployment, client):
    deployment.start_worker()
    head = client.open("w", **BASELINE).head
    admitted = client.admit("w", "a", WRITE, base=head, actor="me")
    assert client.admit("w", "b", WRITE, base=head).code == "busy"
    assert isinstance(client.admit("w", "c", WRITE, wait=False), settleq.Waiting)
    assert client.cancel("w", "c").code == "cancelled"
    assert client.get("w", "a", input=True).input["actor"] == "me"
    assert isinstance(client.get("w", "never"), settleq.Unknown)
    outcome = admitted.successor(make_object_id(1), make_object_id(2))
    settled = client.settle("w", "a", admitted.dispatch, outcome, {"n": 2**70})
    assert (settled.result, settled.adopted) == ({"n": 2**70}, False)
    assert client.current("w").head == settled.committed_successor
    retried = client.admit("w", "a", WRITE, base=head, actor="me")
    assert (type(retried), retried.adopted) == (settleq.Settled, True)
    with pytest.raises(settleq.RejectedError) as raised:
        client.admit("w", "a", Write("b.txt", ""))
    (dead_letter,) = deployment.ledger.list_dead_letters()
    assert (raised.value.code, raised.value.dead_letter) == ("conflict", dead_letter.id)
    assert client.send(build_get(workspace="other")).code == "unknown_workspace"
    assert deployment.redis.keys("rq:job:*") == deployment.redis.keys("rq:finished:*") == []


def test_settle_signs_as_workspace_owner(deployment, holder, manual_worker, run_in_background):
    with Client(deployment.redis_server.url, keys=f"other:{'x' * 32},{KEYS}") as client:
        future = run_in_background(client.settle, "w", "holder", holder["dispatch"], NoChange())
        assert [manual_worker.process_command()["type"] for _ in range(2)] == ["get", "settle"]
        assert future.result().kind == "no_workspace_change"


def test_async_client_serializes_concurrent_tasks(deployment):
    async def make_change(client, name):
        admitted = await client.admit("w", name, WRITE)
        outcome = admitted.successor(make_object_id(name), make_object_id(name, "tree"))
        settled = await client.settle("w", name, admitted.dispatch, outcome)
        return settled.committed_successor.revision

    async def run_scenario():
        async with AsyncClient(deployment.redis_server.url, keys=KEYS) as client:
            await client.open("w", **BASELINE)
            return await asyncio.gather(*(make_change(client, name) for name in "abcde"))

    deployment.start_worker()
    assert sorted(asyncio.run(run_scenario())) == [2, 3, 4, 5, 6]


def test_client_sends_nothing_when_command_is_invalid(deployment, client):
    cases = [
        ("bad_path", lambda: client.admit("w", "a", Write("../x", ""))),
        ("malformed", lambda: client.admit("w", "a b", WRITE)),
        ("malformed", lambda: client.admit("w", "a", {"path": "x"})),
        ("malformed", lambda: client.admit("w", "a", Write("x", "\ud800"))),
        ("too_large", lambda: client.admit("w", "a", Write("x", "x" * 2**23))),
        ("malformed", lambda: client.open("w", **BASELINE | {"commit": b"bytes"})),
        ("malformed", lambda: client.open("\ud800", **BASELINE)),
        ("malformed", lambda: client.settle("w", "a", "d", "no_workspace_change")),
        ("malformed", lambda: client.settle("w", "a", "d", NoChange(), float("nan"))),
        ("result_limit", lambda: client.settle("w", "a", "d", NoChange(), "x" * 2**20)),
        ("malformed", lambda: client.send(b"\xff")),
        ("malformed", lambda: client.send_many([build_open(), {"v": 1}])),
    ]
    for code, call in cases:
        with pytest.raises(settleq.RejectedError, match=f"^{code}: "):
            call()
    assert deployment.redis.keys() == []


def test_client_names_command_field_of_wrong_type(deployment, client):
    workspace = Workspace("w", client)
    mistyped_get = Get(workspace=b"www")
    cases = [
        ("new` must be str, got bytes", lambda: workspace.edit("a.py", "old", b"print()")),
        ("got bytearray. Convert it with `bytes", lambda: workspace.write("a", bytearray(1))),
        ("message` must be str or None, got bytes", lambda: workspace.write("a", "", message=b"m")),
        (
            r"files\[1\].executable` must be bool or None, got int",
            lambda: workspace.patch([File("a", ""), File("b", "", 1)]),
        ),
        ("`tool.path` must be str, got bytes", lambda: client.store("w", "a", Write(b"abc", ""))),
        ("`operation` must be str, got UUID", lambda: client.cancel("w", uuid4())),
        ("`revision` must be int or None, got bool", lambda: client.head("w", True)),
        ("`input` must be bool, got int", lambda: client.get("w", "a", input=0)),
        ("`token` must be str or None, got bytes", lambda: client.pause("w", token=b"")),
        ("`token` must be str, got None", lambda: client.unpause("w", None)),
        ("`command.workspace` must be str", lambda: client.send(mistyped_get)),
        ("Command 0: `workspace` must", lambda: client.send_many(iter([mistyped_get]))),
    ]
    for message, call in cases:
        with pytest.raises(settleq.RejectedError, match=f"^malformed: .*{message}"):
            call()
    assert deployment.redis.keys() == []


def test_client_names_other_argument_of_wrong_type(client):
    cases = [
        ("redis_url", lambda: AsyncClient(b"unix:///socket")),
        ("queue", lambda: AsyncClient(queue=b"settleq")),
        ("keys", lambda: AsyncClient(keys=KEYS.encode())),
        ("home", lambda: AsyncClient(home=1)),
        ("timeout", lambda: AsyncClient(timeout=None)),
        ("transport", lambda: AsyncClient(transport="asyncio")),
        ("timeout", lambda: client.current("w", timeout=True)),
        ("timeout", lambda: Workspace("w", client).write("a", "", timeout="1")),
        ("wait", lambda: client.admit("w", "a", WRITE, wait="no")),
        ("workspace", lambda: client.fetch_presence(b"w")),
        ("commands", lambda: client.send_many(build_open())),
        ("validate", lambda: client.send_many([], validate=0)),
    ]
    for parameter, call in cases:
        with pytest.raises(settleq.ArgumentError, match=f"`{parameter}` must be") as raised:
            call()
        assert raised.value.parameter == parameter


def test_client_accepts_list_for_tuple_and_enum_for_text(
    client, holder, manual_worker, run_in_background
):
    path = StrEnum("Name", {"A": "a.txt"}).A
    future = run_in_background(client.store, "w", "a", Patch([File(path, "")]), timeout=30)
    assert manual_worker.process_command()["args"] == {"files": [{"path": "a.txt", "content": ""}]}
    assert future.result().id == "a"


def test_client_names_invalid_timeout_and_keys(deployment, client):
    for timeout in (0, float("inf"), float("nan")):
        with pytest.raises(settleq.ArgumentError, match=f"`timeout` must .* got {timeout}"):
            client.current("w", timeout=timeout)
    for keys in (None, " "):
        with pytest.raises(settleq.SetupError, match="key"):
            Client(deployment.redis_server.url, keys=keys).open("w", **BASELINE)


@pytest.mark.parametrize("lost_item", ["queue", "job", "reply", "server"])
def test_client_resends_under_new_job_id_when_job_is_lost(
    deployment, client, manual_worker, run_in_background, lost_item
):
    redis = deployment.redis
    future = run_in_background(client.open, "w", **BASELINE)
    (first_job,) = wait_until(lambda: list_queued_jobs(redis))
    if lost_item == "server":
        deployment.redis_server.stop(signal.SIGKILL)
        deployment.redis_server.start()
    elif lost_item == "reply":
        manual_worker.ledger.apply_batch([decode_command(manual_worker.claim_command())])
        redis.flushall()
    else:
        redis.delete(QUEUE_KEY if lost_item == "queue" else f"rq:job:{first_job}")
    wait_until(lambda: set(list_queued_jobs(redis)) - {first_job})
    redis.lrem(QUEUE_KEY, 0, first_job)
    manual_worker.process_command()
    assert future.result().adopted == (lost_item == "reply")


def test_client_does_not_resend_when_job_is_queued_or_leased(
    deployment, client, manual_worker, run_in_background
):
    redis = deployment.redis
    future = run_in_background(client.open, "w", **BASELINE)
    first_job = wait_until(lambda: list_queued_jobs(redis))
    wait_for_lost_job_checks(redis)
    assert list_queued_jobs(redis) == first_job
    text = manual_worker.claim_command()
    wait_for_lost_job_checks(redis)
    assert list_queued_jobs(redis) == []
    manual_worker.reply_to(text)
    assert not future.result().adopted


@pytest.mark.parametrize("is_notified", [True, False])
def test_admit_returns_on_notification_or_poll(
    deployment, client, holder, manual_worker, run_in_background, is_notified
):
    client.session.poll_interval = 600 if is_notified else 0.05
    future = run_in_background(client.admit, "w", "a", WRITE, timeout=60)
    assert [manual_worker.process_command()["type"] for _ in range(2)] == ["admit", "get"]
    deployment.ledger.send(build_settle("holder", holder))
    for malformed in (b"\xff", b"[]", b"{"):
        deployment.redis.publish("settleq:news:w:a", malformed)
    if is_notified:
        deployment.redis.publish("settleq:news:w:a", '{"operation":"a","status":"admitted"}')
    assert manual_worker.process_command()["type"] == "get"
    assert (future.result().base.revision, future.result().adopted) == (2, False)


@pytest.mark.parametrize("wait", [True, False])
def test_admit_sets_deadline(ledger, client, manual_worker, run_in_background, wait):
    ledger.send(build_open())
    start_time = datetime.now(UTC)
    client.session.cancel_timeout = Session.cancel_timeout
    future = run_in_background(client.admit, "w", "a", WRITE, wait=wait, timeout=100)
    deadline = datetime.fromisoformat(manual_worker.process_command()["deadline"])
    assert (deadline - start_time).total_seconds() >= 100
    assert (deadline - datetime.now(UTC)).total_seconds() <= 110
    assert isinstance(future.result(), settleq.Admitted)


@both_databases
@pytest.mark.usefixtures("holder")
def test_admit_cancels_on_timeout(deployment, client):
    deployment.start_worker()
    with pytest.raises(settleq.TimedOutError, match="never apply"):
        client.admit("w", "a", WRITE, timeout=0.3)
    assert get_status(deployment.ledger, "a") == "cancelled"


@pytest.mark.parametrize("wait", [True, False])
def test_admit_returns_grant_when_it_races_timeout(
    deployment, client, manual_worker, run_in_background, wait
):
    deployment.ledger.send(build_open())
    future = run_in_background(client.admit, "w", "a", WRITE, wait=wait, timeout=0.1)
    wait_until(lambda: len(list_queued_jobs(deployment.redis)) == 2)
    assert [manual_worker.process_command()["type"] for _ in range(2)] == ["admit", "cancel"]
    assert future.result().cancel_requested


def test_admit_reports_poison_as_unknown_outcome(deployment, client, holder, run_in_background):
    future = run_in_background(client.admit, "w", "a", WRITE, timeout=90)
    (job,) = wait_until(lambda: list_queued_jobs(deployment.redis))
    deployment.redis.hset(f"rq:job:{job}", "settleq_deaths", 4)
    deployment.start_worker()
    with pytest.raises(settleq.OutcomeUnknownError, match="workers died"):
        future.result()


def test_admit_cancels_on_sigint(deployment, holder, manual_worker):
    script = "import settleq; settleq.Client().admit('w', 'a', settleq.Write('a.txt', ''))"
    agent = deployment.spawn("-c", script, fresh=True)
    assert [manual_worker.process_command()["type"] for _ in range(2)] == ["admit", "get"]
    agent.send_signal(signal.SIGINT)
    wait_until(lambda: manual_worker.process_command()["type"] == "cancel")
    assert agent.wait(30) == -signal.SIGINT
    assert "was withdrawn" in agent.log.read_text()
    assert get_status(deployment.ledger, "a") == "cancelled"


@pytest.mark.usefixtures("holder")
@pytest.mark.parametrize(("is_confirmed", "note"), [(True, "withdrawn"), (False, "is unknown")])
def test_admit_cancels_or_reports_unknown_outcome_when_task_is_cancelled(
    deployment, manual_worker, is_confirmed, note
):
    async def run_scenario():
        async with AsyncClient(deployment.redis_server.url) as client:
            client.session.cancel_timeout = (
                LONG_CANCEL_TIMEOUT if is_confirmed else SHORT_CANCEL_TIMEOUT
            )
            task = asyncio.create_task(client.admit("w", "a", WRITE))
            for _ in ("admit", "get"):
                await asyncio.to_thread(manual_worker.process_command)
            task.cancel()
            if is_confirmed:
                await asyncio.to_thread(
                    wait_until, lambda: manual_worker.process_command()["type"] == "cancel"
                )
            with pytest.raises(asyncio.CancelledError, match=note):
                await task

    asyncio.run(run_scenario())
    assert get_status(deployment.ledger, "a") == ("cancelled" if is_confirmed else "waiting")


def test_client_reports_unknown_outcome_when_no_worker_runs(deployment, client):
    client.session.cancel_timeout = SHORT_CANCEL_TIMEOUT
    deployment.redis.sadd("rq:workers:settleq", "rq:worker:long-dead")
    with pytest.raises(settleq.OutcomeUnknownError, match="No worker is serving"):
        client.current("w", timeout=0.1)
    with pytest.raises(settleq.OutcomeUnknownError, match=r"not be cancelled.*unknown.*`get`"):
        client.admit("w", "a", WRITE, timeout=0.1)


def test_client_reports_outage_when_redis_is_unreachable(deployment, client, run_in_background):
    future = run_in_background(client.current, "w", timeout=2)
    wait_until(lambda: list_queued_jobs(deployment.redis))
    deployment.redis_server.stop()
    with pytest.raises(settleq.OutcomeUnknownError, match="Redis is unavailable"):
        future.result()
    url = deployment.redis_server.url
    for call in (
        lambda: Client(url).admit("w", "a", WRITE),
        lambda: asyncio.run(AsyncClient(url).current("w")),
    ):
        with pytest.raises(settleq.UnavailableError, match="Redis is unavailable") as raised:
            call()
        assert raised.type is settleq.UnavailableError  # Nothing was sent, so nothing is unknown.


@both_databases
def test_send_many_keeps_workspace_order_across_two_workers(deployment, client):
    for _ in range(2):
        deployment.start_worker("--batch", 2)
    names, operations = ["u", "v", "w"], [f"op{number}" for number in range(12)]
    commands = [
        command
        for name in names
        for command in (
            build_open(name),
            *(build_admit(operation_id, name) for operation_id in operations),
        )
    ]
    *replies, malformed = client.send_many([*commands, "not JSON"], validate=False)
    kinds = [settleq.Opened, settleq.Admitted] + [settleq.Waiting] * 11
    assert ([type(reply) for reply in replies], malformed.code) == (kinds * 3, "malformed")
    for name in names:
        logged = [entry["operation"] for entry in deployment.ledger.list_log_entries(name)[1:]]
        assert list(dict.fromkeys(logged)) == operations
    assert client.send_many([]) == []


def test_client_imports_only_redis_of_its_large_dependencies(deployment):
    script = "import sys, settleq; settleq.Client(); print(*sys.modules)"
    process = deployment.spawn("-c", script, fresh=True)
    assert process.wait(60) == 0
    loaded = set(process.log.read_text().split())
    assert loaded & {"redis", "sqlalchemy", "pygit2", "psycopg", "anyio"} == {"redis"}
