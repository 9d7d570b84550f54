"""A real owner whose repository cannot be written for a while."""

import errno
import os
import resource
from contextlib import contextmanager

import pygit2
import pytest

from settleq import Workspace
from settleq.owner.storage_errors import find_transient_cause
from settleq.owner.workspace_owner import MAX_BUILD_ATTEMPTS
from tests.support import commands
from tests.support.full_disk import fill_file_system
from tests.support.owner import run_owner_service
from tests.support.waiting import wait_until


@pytest.fixture
def dialect():
    return "sqlite"


@contextmanager
def limit_resource(process, resource_id, soft_limit):
    original_limits = resource.prlimit(process.pid, resource_id)
    resource.prlimit(process.pid, resource_id, (soft_limit, original_limits[1]))
    yield
    resource.prlimit(process.pid, resource_id, original_limits)


@contextmanager
def lock_pin(owner_harness):
    lock_path = owner_harness.path / ".git/refs/settleq/pins/app.lock"
    lock_path.write_text("external")
    yield
    assert lock_path.read_text() == "external"
    lock_path.unlink()


def wait_for_publish_error(owner_harness, expected_text):
    client = owner_harness.client
    wait_until(lambda: expected_text in (client.fetch_presence("app").publish_error or ""))


def wait_for_retries(owner_harness):
    """Wait until the owner has tried more often than it would with an input that fails."""
    with owner_harness.redis.monitor() as monitor:
        poll_count = 0
        while poll_count <= 2 * MAX_BUILD_ATTEMPTS:
            poll_count += monitor.next_command()["command"].startswith("SET settleq:owner:app")


def assert_edit_outlasts(owner_harness, fault, expected_text, operation_id="op"):
    with fault:
        owner_harness.admit_edit(operation_id)
        wait_for_publish_error(owner_harness, expected_text)
        wait_for_retries(owner_harness)
        assert owner_harness.client.current("app").reserved_by == operation_id
    settled = owner_harness.wait_for_settlement(operation_id)
    assert settled["kind"] == "successor"
    owner_harness.wait_for_branch(settled["committed_successor"]["commit"])
    wait_until(lambda: owner_harness.client.fetch_presence("app").publish_error is None)


def test_owner_waits_at_start_up_and_during_edit_when_disk_is_full(
    owner_harness, small_file_system
):
    with fill_file_system(small_file_system):
        owner = owner_harness.deployment.spawn_function(run_owner_service, owner_harness.path, None)
        owner.wait_for_log("No space left")
    owner.wait_for_log("Serving")
    assert_edit_outlasts(owner_harness, fill_file_system(small_file_system), "No space left")
    assert owner.count_log_matches("WARNING") == 2

    owner_harness.stop_process(owner)
    with fill_file_system(small_file_system):
        owner_harness.start_owner()
        assert Workspace("app", owner_harness.client).read("log").text == "op end"


def test_owner_waits_when_journal_and_objects_cannot_be_written(owner_harness):
    owner = owner_harness.start_owner()
    fault = limit_resource(owner, resource.RLIMIT_FSIZE, 0)
    assert_edit_outlasts(owner_harness, fault, "File too large")


def test_owner_waits_when_file_descriptors_are_exhausted(owner_harness):
    owner = owner_harness.start_owner()
    owner_harness.workspace.write("dir/new", "x")
    fault = limit_resource(owner, resource.RLIMIT_NOFILE, 3)
    assert_edit_outlasts(owner_harness, fault, "Too many open files")


def test_owner_waits_and_logs_once_when_pin_is_locked(owner_harness):
    owner = owner_harness.start_owner()
    assert_edit_outlasts(owner_harness, lock_pin(owner_harness), "app.lock")
    assert owner.count_log_matches("WARNING") == 1


def test_waiting_owner_serves_reads_and_honours_cancellation_deadline_and_sigterm(owner_harness):
    owner, client = owner_harness.start_owner(), owner_harness.client
    with lock_pin(owner_harness):
        owner_harness.admit_edit("cancelled")
        wait_for_publish_error(owner_harness, "app.lock")
        assert owner_harness.workspace.read("log").text == "end"
        client.cancel("app", "cancelled")
        assert owner_harness.wait_for_settlement("cancelled")["result"]["code"] == "cancelled"

        client.send(commands.build_admit("expired", "app", deadline=commands.make_deadline(0.5)))
        wait_until(lambda: client.current("app").reserved_by is None)
        reply = client.get("app", "expired")
        assert (getattr(reply, "code", None) or reply.result["code"]) == "expired"
        assert "app.lock" in client.fetch_presence("app").publish_error

        owner_harness.admit_edit("kept")
        owner_harness.stop_process(owner)
    owner_harness.start_owner()
    assert owner_harness.wait_for_settlement("kept")["kind"] == "successor"


def test_idle_owner_clears_publish_error_when_repository_is_writable_again(owner_harness):
    owner_harness.start_owner()
    with lock_pin(owner_harness):
        owner_harness.admit_edit("op")
        wait_for_publish_error(owner_harness, "app.lock")
        owner_harness.client.cancel("app", "op")
        owner_harness.wait_for_settlement("op")
    wait_until(lambda: owner_harness.client.fetch_presence("app").publish_error is None)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EMFILE])
def test_find_transient_cause_recognises_libgit2_wrappers(code):
    text = os.strerror(code)
    for error_type in (OSError, pygit2.GitError):
        assert find_transient_cause(error_type(f"failed to open 'path': {text}")) == text
    assert find_transient_cause(OSError(code, text, "path")) == text
    assert find_transient_cause(FileNotFoundError(errno.ENOENT, "No such file", text)) is None
    assert find_transient_cause(ValueError(text)) is None
