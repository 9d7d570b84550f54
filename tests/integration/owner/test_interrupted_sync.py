"""A sync that is killed, overtaken by edits, or out of disk space."""

import os
import signal

import pytest

from settleq import Client, Mover
from settleq.owner.running_move import RunningMove
from settleq.owner.sync_planner import SyncPlanner
from settleq.protocol.errors import UnavailableError
from tests.support.full_disk import fill_file_system
from tests.support.git import commit_files
from tests.support.waiting import wait_until


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def client(owner_harness):
    return owner_harness.client


@pytest.fixture
def owner(owner_harness):
    """The owner of a workspace that is at revision 2, and has diverged from `main`."""
    process = owner_harness.start_owner()
    owner_harness.workspace.edit("log", "end", "one end")
    commit_files(owner_harness.path, {"theirs": "theirs"})
    return process


def run_sync(path, method_name=None, signal_number=signal.SIGKILL):
    """Sync, and send `signal_number` to this process in place of the call of `method_name`."""
    if method_name:
        target = Client if hasattr(Client, method_name) else RunningMove
        setattr(target, method_name, lambda *_, **__: os.kill(os.getpid(), signal_number))
    Mover(Client(), path, "app").sync("main", operation="sync")


def list_running_moves(owner_harness):
    return list(owner_harness.path.glob(".git/settleq/workspaces/app/running-moves/*"))


@pytest.mark.parametrize("method_name", ["pause", "_pin_commits", "move", "unpause"])
def test_killed_sync_leaves_nothing_held(owner_harness, client, owner, method_name):
    process = owner_harness.deployment.spawn_function(run_sync, owner_harness.path, method_name)
    owner_harness.assert_killed(process)
    owner_harness.workspace.write("after", "after")
    synced = Mover(client, owner_harness.path, "app").sync("main", operation="sync")
    assert synced.adopted == (method_name == "unpause")
    assert (client.head("app").revision, client.current("app").reserved_by) == (4, None)
    assert not list_running_moves(owner_harness)
    assert not list(owner_harness.path.glob(".git/objects/pack/*.keep"))


def test_owner_ends_pause_only_when_its_sync_is_dead(owner_harness, client, owner):
    token = client.pause("app")
    process = owner_harness.deployment.spawn_function(
        run_sync, owner_harness.path, "move", signal.SIGSTOP
    )
    wait_until(lambda: client.current("app").waiting)
    client.unpause("app", token)
    process.wait_until_stopped()
    owner_harness.stop_process(owner)
    owner_harness.start_owner()  # It has polled the workspace once it is serving.
    assert client.current("app").paused
    process.kill()
    wait_until(lambda: client.current("app").reserved_by is None)


def test_killed_sync_holds_nothing_when_no_owner_is_running(owner_harness, client, owner):
    owner_harness.stop_process(owner)
    spawn_function = owner_harness.deployment.spawn_function
    owner_harness.assert_killed(spawn_function(run_sync, owner_harness.path, "move"))
    assert client.current("app").reserved_by is None

    token = client.pause("app")
    process = spawn_function(run_sync, owner_harness.path)
    wait_until(lambda: client.current("app").waiting)
    process.kill()
    owner_harness.assert_killed(process)
    client.unpause("app", token)
    assert Mover(client, owner_harness.path, "app").rewind(1).head.revision == 3


@pytest.mark.parametrize(
    ("target", "method_name"), [(SyncPlanner, "plan_sync"), (RunningMove, "send")]
)
def test_sync_pauses_when_edits_overtake_it(
    owner_harness, client, owner, monkeypatch, target, method_name
):
    original_method = getattr(target, method_name)

    def edit_and_call(*arguments):
        if not client.current("app").paused:
            owner_harness.workspace.edit("log", "end", "more end")
        return original_method(*arguments)

    monkeypatch.setattr(target, method_name, edit_and_call)
    assert Mover(client, owner_harness.path, "app").sync("main").head.revision == 4
    assert owner_harness.workspace.read("log").text == "one more end"
    assert owner_harness.workspace.read("theirs").text == "theirs"


@pytest.mark.parametrize("resource", ["blocks", "inodes"])
def test_sync_is_retryable_at_every_step_when_disk_is_full(
    owner_harness, client, small_file_system, owner, resource
):
    owner_harness.stop_process(owner)
    mover = Mover(client, owner_harness.path, "app")
    with fill_file_system(small_file_system):
        filler, *empty_files = sorted(small_file_system.glob("filler*"))
        if resource == "inodes":
            os.truncate(filler, 0)
        while resource == "blocks" and empty_files:
            empty_files.pop().unlink()
        while client.head("app").revision == 2:
            try:
                mover.sync("main", operation="sync")
            except UnavailableError as error:
                assert "No space left on device" in str(error)  # noqa: PT017
                if resource == "inodes":
                    empty_files.pop().unlink()
                else:
                    os.truncate(filler, filler.stat().st_size - 4096)
    assert client.current("app").reserved_by is None
