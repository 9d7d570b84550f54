"""The scenarios in which a producer is its own owner, and sends both `admit` and `settle`."""

import hashlib
import multiprocessing
import secrets
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from settleq.client.sync_client import Client
from settleq.core import facts
from settleq.demo.context import DemoContext
from settleq.ledger.dead_letters import DeadLetterFilter, iter_dead_letters
from settleq.ledger.views.fact_log import iter_log_entries
from settleq.protocol.commands import Admit, Settle, Successor
from settleq.protocol.errors import RejectedError, UnavailableError
from settleq.protocol.replies import Admitted, Rejected, Settled, get_reply_status
from settleq.protocol.tools import Write
from settleq.protocol.values import OperationId, WorkspaceId

PRODUCER_COUNT = 4
CHANGES_PER_PRODUCER = 50
WORKSPACE_ID = WorkspaceId("race")


def race_producers(context: DemoContext) -> None:
    """Check that each acknowledged change is recorded once, although a worker is killed."""
    context.print_heading(f"{PRODUCER_COUNT} producers race for one workspace through 2 workers")
    client = context.client
    _open_workspace(client, WORKSPACE_ID)
    with ProcessPoolExecutor(PRODUCER_COUNT, multiprocessing.get_context("spawn")) as pool:
        commit_lists = pool.map(_produce_changes, range(PRODUCER_COUNT))
        context.stack.wait_until(lambda: client.current(WORKSPACE_ID).head.revision > 1)
        context.kill_busy_worker()
        kill_time = time.monotonic()
        acknowledged = Counter(*commits for commits in commit_lists)
    context.stack.restart_exited_processes()
    with context.open_database() as database:
        events = (entry.event for entry in iter_log_entries(database, WORKSPACE_ID))
        recorded = Counter[str](
            event.outcome.commit
            for event in events
            if isinstance(event, facts.Settled) and isinstance(event.outcome, Successor)
        )
    revision = client.current(WORKSPACE_ID).head.revision
    context.report_check(
        recorded == acknowledged
        and revision - 1 == len(recorded) == PRODUCER_COUNT * CHANGES_PER_PRODUCER,
        f"{time.monotonic() - kill_time:.1f} s later: {acknowledged.total()} changes acknowledged,"
        f" {recorded.total()} recorded, and the head is at revision {revision}",
    )


def retry_operation(context: DemoContext) -> None:
    """Check that an exact retry adopts, and that a changed body is a conflict."""
    context.print_heading("A producer sends an old operation again")
    client = context.client
    head = client.current(WORKSPACE_ID).head
    reply = client.admit(WORKSPACE_ID, "p0-0", _build_write("p0-0"))
    context.report_check(
        isinstance(reply, Settled) and reply.adopted and client.current(WORKSPACE_ID).head == head,
        f"with the same body: {get_reply_status(reply)}, adopted={reply.adopted}",
    )
    try:
        reply = client.admit(WORKSPACE_ID, "p0-0", Write("p0-0.txt", "something else"))
        outcome = get_reply_status(reply)
    except RejectedError as error:
        outcome = error.code
    context.report_check(outcome == "conflict", f"with a changed body: {outcome}")


def forge_settlement(context: DemoContext) -> None:
    """Check that a settlement with an invalid proof changes nothing and is dead-lettered."""
    context.print_heading("Somebody without the owner's key tries to settle")
    client, operation_id = context.client, OperationId("guarded")
    admitted = client.admit(WORKSPACE_ID, operation_id, _build_write(operation_id))
    assert isinstance(admitted, Admitted)
    reply = client.send(
        Settle(
            workspace=WORKSPACE_ID,
            operation=operation_id,
            dispatch=admitted.dispatch,
            outcome=admitted.successor(_make_object_id("forged"), _make_object_id("forged tree")),
            result=None,
            proof=secrets.token_hex(32),
        )
    )
    with context.open_database() as database:
        dead_letters = iter_dead_letters(database, DeadLetterFilter())
        codes_by_id = {dead_letter.id: dead_letter.code for dead_letter in dead_letters}
    dead_letter_id = reply.dead_letter if isinstance(reply, Rejected) else None
    code = codes_by_id.get(dead_letter_id or "")
    context.report_check(code == "bad_proof", f"dead letter {dead_letter_id}: {code}")
    current = client.current(WORKSPACE_ID)
    context.report_check(
        current.head == admitted.base and current.reserved_by == operation_id,
        f"the head is at revision {current.head.revision}, reserved by {current.reserved_by}",
    )


def replay_dead_letter(context: DemoContext) -> None:
    """Check that a rejected admission applies when it is replayed after its cause is fixed."""
    context.print_heading("An admission arrives before its workspace is opened")
    client, workspace_id, operation_id = context.client, WorkspaceId("late"), OperationId("early")
    write = _build_write(operation_id)
    rejected = client.send(
        Admit(workspace=workspace_id, operation=operation_id, tool="Write", args=write)
    )
    assert isinstance(rejected, Rejected)
    context.report_check(
        rejected.code == "unknown_workspace", f"dead letter {rejected.dead_letter}: {rejected.code}"
    )
    _open_workspace(client, workspace_id)
    context.run_cli("dlq", "replay", str(rejected.dead_letter))
    reply = client.get(workspace_id, operation_id)
    context.report_check(
        isinstance(reply, Admitted), f"after `settleq dlq replay`, it is {get_reply_status(reply)}"
    )


def _produce_changes(producer_index: int) -> list[str]:
    """Admit and settle one producer's changes, and return the acknowledged commit ids."""
    commits = []
    with Client() as client:
        for change_index in range(CHANGES_PER_PRODUCER):
            operation_id = f"p{producer_index}-{change_index}"
            admitted = client.admit(WORKSPACE_ID, operation_id, _build_write(operation_id))
            if not isinstance(admitted, Admitted):
                raise UnavailableError(f"Operation {operation_id} was not admitted: {admitted}")
            commit = _make_object_id(admitted.base.commit, operation_id)
            outcome = admitted.successor(commit, _make_object_id("tree", commit))
            result = {"number": change_index}
            client.settle(WORKSPACE_ID, operation_id, admitted.dispatch, outcome, result)
            commits.append(commit)
    return commits


def _make_object_id(*parts: str) -> str:
    """Derive an id from `parts`. These scenarios have no storage that would assign one."""
    return hashlib.sha1(" ".join(parts).encode()).hexdigest()


def _open_workspace(client: Client, workspace_id: str) -> None:
    commit, tree = _make_object_id("commit"), _make_object_id("tree")
    client.open(workspace_id, repository="demo", commit=commit, tree=tree)


def _build_write(operation_id: str) -> Write:
    return Write(f"{operation_id}.txt", f"written by {operation_id}\n")
