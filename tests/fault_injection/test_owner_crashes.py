"""Recovery after the Git owner is killed with SIGKILL."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from settleq import File
from settleq.owner.workspace_owner import MAX_BUILD_ATTEMPTS
from tests.support.crashing_owner import CRASH_POINTS
from tests.support.git import assert_fsck_passes


@pytest.fixture
def dialect():
    return "sqlite"


def list_ref_locks(repository):
    return list(repository.glob(".git/refs/**/*.lock"))


def test_owner_commits_exactly_once_when_killed_at_any_step(owner_harness):
    operation_ids = []
    for index, crash_point in enumerate(CRASH_POINTS):
        operation_ids.append(f"op{index}")
        owner = owner_harness.start_owner(crash_point=crash_point)
        owner_harness.admit_edit(operation_ids[-1])
        owner_harness.assert_killed(owner)
        expected_lock_count = 1 if crash_point.startswith("holding") else 0
        assert len(list_ref_locks(owner_harness.path)) == expected_lock_count, crash_point
        assert_fsck_passes(owner_harness.path)

        owner = owner_harness.start_owner()
        settled = owner_harness.wait_for_settlement(operation_ids[-1])
        owner_harness.wait_for_branch(settled["committed_successor"]["commit"])
        owner_harness.stop_process(owner)
        commit_count = int(owner_harness.run_git("rev-list", "--count", "main..settleq/app"))
        assert commit_count == len(operation_ids), crash_point
        assert not list_ref_locks(owner_harness.path), crash_point
        assert "WARNING" not in owner.log.read_text().upper(), crash_point
    assert owner_harness.run_git("show", "settleq/app:log").split() == [*operation_ids, "end"]


def test_candidate_survives_gc_before_settlement(owner_harness):
    owner = owner_harness.start_owner(crash_point="before_settlement")
    owner_harness.admit_edit("op")
    owner_harness.assert_killed(owner)
    candidate = owner_harness.run_git("rev-parse", "refs/settleq/pins/app")
    owner_harness.run_git("gc", "--prune=now")
    assert owner_harness.run_git("show", f"{candidate}:log") == "op end"
    owner_harness.start_owner()
    owner_harness.wait_for_branch(candidate)


def test_operation_fails_and_releases_workspace_when_every_build_crashes(owner_harness):
    owner_harness.stop_process(owner_harness.start_owner())
    owner_harness.admit_edit("fatal")
    for _ in range(MAX_BUILD_ATTEMPTS):
        owner_harness.assert_killed(owner_harness.start_owner(crash_point="during_build"))
    owner_harness.start_owner()
    assert owner_harness.wait_for_settlement("fatal")["result"]["code"] == "owner_failed"
    assert owner_harness.workspace.write("next", "x").revision == 2


def test_standby_owner_takes_over_when_active_owner_is_killed(owner_harness):
    active_owner = owner_harness.start_owner(crash_point="after_settlement")
    standby_owner = owner_harness.spawn_cli_owner().wait_for_log("Standing by")
    owner_harness.workspace.edit("log", "end", "one end")
    owner_harness.assert_killed(active_owner)
    owner_harness.wait_for_branch(owner_harness.workspace.edit("log", "end", "two end").commit)
    assert owner_harness.run_git("show", "settleq/app:log") == "one two end"
    assert standby_owner.poll() is None


@pytest.mark.parametrize("crash_point", ["between_objects", "before_pin"])
def test_upload_commits_once_and_leaves_no_garbage_when_owner_is_killed(owner_harness, crash_point):
    owner = owner_harness.start_owner(crash_point=crash_point)
    files = [File(f"many/{number}", str(number)) for number in range(1001)]
    with ThreadPoolExecutor() as executor:
        change = executor.submit(owner_harness.workspace.patch, files)
        owner_harness.assert_killed(owner)
        owner_harness.start_owner()
        assert owner_harness.run_git("rev-list", f"main..{change.result()}") == str(change.result())
    assert {"packs: 1", "garbage: 0"} <= set(
        owner_harness.run_git("count-objects", "-v").split("\n")
    )
    assert not list(owner_harness.path.glob(".git/settleq/**/new.*"))
