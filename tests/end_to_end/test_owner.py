"""The Git owner as a process, with a real worker and a real repository."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from settleq import Edit, File, NoEffectError
from settleq.protocol.errors import UnavailableError
from settleq.protocol.replies import Admitted
from tests.support import commands
from tests.support.git import get_loose_object_path, run_git
from tests.support.ledger import LedgerHarness
from tests.support.waiting import wait_until

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
MALFORMED_PAYLOADS = [
    b"",
    b"\xff",
    b"[" * 20_000,
    b"x" * 40_000,
    b"null",
    b'{"id": 1}',
    b'{"id": "\\ud800"}',
]
INVALID_READ_REQUESTS = [
    ({"type": "other"}, "malformed"),
    ({"path": 1}, "malformed"),
    ({"revision": 0}, "malformed"),
    ({"revision": 99}, "unknown_revision"),
    ({"revision": 10**30}, "unknown_revision"),
    *(({"path": path}, "directory") for path in ["", "dir"]),
    *(({"path": path}, "not_found") for path in ["/", "log\0", "../app/log", "log/x"]),
    *(({"path": path}, "not_found") for path in [".git/config", "dir//é", "a/" * 10_000]),
]


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def workspace(owner_harness):
    return owner_harness.workspace


def list_paths(listing):
    return [entry.path for entry in listing.entries]


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_owner_makes_linear_commits_and_preserves_index_and_working_tree(owner_harness, workspace):
    (owner_harness.path / "log").write_text("uncommitted work")
    owner_harness.run_git("add", "log")
    original_index = (owner_harness.path / ".git/index").read_bytes()
    owner_harness.start_cli_owner()
    commits = []
    for index in range(4):
        commits.append(workspace.edit("log", "end", f"{index} end").commit)
        owner_harness.wait_for_branch(commits[-1])
        if index == 1:
            owner_harness.run_git("gc")
    assert owner_harness.run_git("rev-list", "--reverse", "main..settleq/app").split() == commits
    assert workspace.read("log").text == "0 1 2 3 end"
    assert workspace.read("log", revision=2).text == "0 end"
    assert list_paths(workspace.list(recursive=True)) == ["dir/é", "log"]
    pinned_commits = owner_harness.run_git("for-each-ref", "--format=%(objectname)", "refs/settleq")
    assert pinned_commits == commits[-1]
    assert (owner_harness.path / ".git/index").read_bytes() == original_index
    assert (owner_harness.path / "log").read_text() == "uncommitted work"
    assert owner_harness.deployment.ledger.verify() == []


def test_owner_settles_wait_queue_in_order(owner_harness, workspace):
    owner_harness.start_owner()
    token = owner_harness.client.pause("app")
    for operation_id in ("a", "b", "c"):
        edit = Edit("log", "end", f"{operation_id} end")
        owner_harness.client.admit("app", operation_id, edit, wait=False)
    owner_harness.client.unpause("app", token)
    settled = owner_harness.wait_for_settlement("c")
    owner_harness.wait_for_branch(settled["committed_successor"]["commit"])
    assert workspace.read("log").text == "a b c end"


def test_owner_settles_extreme_inputs_when_locale_is_ascii(owner_harness, workspace):
    owner = owner_harness.start_cli_owner(env=ASCII_LOCALE, fresh=True)
    files = [File(f"many/{index}", "\x01") for index in range(1000)]
    assert workspace.patch(files, max_result_bytes=1024).truncated
    assert workspace.write("/".join(["😀" * 15] * 65), "\0", max_result_bytes=1024).changed
    assert workspace.write("é/one", "1").changed
    assert workspace.rename("dir/é", "é/two").changed
    assert list_paths(workspace.list("é")) == ["é/one", "é/two"]
    for path, expected_code in [("É", "name_collision"), ("😀" * 15, "directory")]:
        with pytest.raises(NoEffectError, match=expected_code):
            workspace.write(path, "x", max_result_bytes=1024)
    assert "Traceback" not in owner.log.read_text()


def test_publish_error_delays_branch_but_not_edits(owner_harness, workspace):
    owner = owner_harness.start_owner()
    owner_harness.run_git("switch", "settleq/app")
    change = workspace.write("new", "x")
    owner.wait_for_log("git switch --detach")
    assert owner_harness.run_git("status", "--porcelain") == ""
    owner_harness.run_git("switch", "--detach")
    owner_harness.wait_for_branch(change.commit)


def test_second_owner_exits_when_repository_is_clone_or_copy(owner_harness, workspace, tmp_path):
    owner_harness.start_owner()
    run_git(tmp_path, "clone", owner_harness.path, "clone")
    shutil.copytree(owner_harness.path, tmp_path / "copy", symlinks=True)
    for directory_name, expected_text in [
        ("clone", "another repository or clone"),
        ("copy", "another copy"),
    ]:
        second_owner = owner_harness.spawn_cli_owner(tmp_path / directory_name)
        owner_harness.assert_exits_with_error(second_owner, expected_text)
    owner_harness.wait_for_branch(workspace.write("new", "x").commit)


@pytest.mark.parametrize("missing_object", ["settleq/app", "settleq/app:dir"])
def test_owner_exits_without_settling_when_object_is_missing(
    owner_harness, workspace, missing_object
):
    owner = owner_harness.start_owner()
    owner_harness.wait_for_branch(workspace.write("dir/new", "x").commit)
    owner_harness.stop_process(owner)
    object_path = get_loose_object_path(owner_harness.path, missing_object)
    backup_path = object_path.rename(owner_harness.path / "backup")
    owner_harness.client.send(
        commands.build_admit("op", "app", args={"path": "dir/other", "content": "y"})
    )
    owner_harness.assert_exits_with_error(owner_harness.spawn_cli_owner(), "lacks")
    assert isinstance(owner_harness.client.get("app", "op"), Admitted)
    backup_path.rename(object_path)


@pytest.mark.parametrize("database_change", ["restored", "replaced"])
def test_owner_exits_until_branch_is_renamed_when_branch_is_ahead_of_ledger(
    owner_harness, workspace, tmp_path, database_change
):
    owner = owner_harness.start_cli_owner()
    new_database = tmp_path / "new.db"
    if database_change == "restored":
        with closing(sqlite3.connect(tmp_path / "ledger.db")) as connection:
            connection.execute("VACUUM INTO ?", [str(new_database)])
    LedgerHarness(f"sqlite:///{new_database}").close()
    unrecorded_commit = workspace.write("new", "x").commit
    owner_harness.wait_for_branch(unrecorded_commit)
    owner_harness.stop_process(owner_harness.worker)
    owner_harness.deployment.start_worker(env={"SETTLEQ_DATABASE_URL": f"sqlite:///{new_database}"})

    remedy = "git branch -m settleq/app saved"
    owner_harness.assert_exits_with_error(owner, remedy)
    owner_harness.assert_exits_with_error(owner_harness.spawn_cli_owner(), remedy)
    owner_harness.run_git("branch", "-m", "settleq/app", "saved")
    owner_harness.start_owner()
    owner_harness.wait_for_branch(workspace.write("other", "y").commit)
    assert owner_harness.run_git("rev-parse", "saved") == unrecorded_commit


def test_owner_exits_without_moving_branch_when_key_is_wrong(owner_harness):
    owner_harness.stop_process(owner_harness.start_cli_owner())
    owner_harness.admit_edit("op")
    for owner_id, expected_text in [
        (commands.OWNER, "bad_proof"),
        ("other", "belongs to owner acme"),
    ]:
        owner = owner_harness.spawn_cli_owner(env={"SETTLEQ_OWNER_KEYS": f"{owner_id}:{'f' * 32}"})
        owner_harness.assert_exits_with_error(owner, expected_text)
    baseline_commit = owner_harness.run_git("rev-parse", "main")
    assert owner_harness.run_git("rev-parse", "settleq/app") == baseline_commit
    owner_harness.start_owner()
    assert owner_harness.wait_for_settlement("op")["kind"] == "successor"


def test_owner_recovers_from_lost_wake_up_and_redis_restart(owner_harness, workspace):
    deployment = owner_harness.deployment
    owner = owner_harness.start_owner()
    # This bypasses the worker, so no wake-up is published.
    assert deployment.ledger.send(commands.build_admit("op", "app"))["status"] == "admitted"
    assert owner_harness.wait_for_settlement("op")["kind"] == "successor"
    deployment.redis_server.stop(signal.SIGKILL)
    owner.wait_for_log("Redis is unavailable")
    deployment.redis_server.start()
    wait_until(lambda: owner_harness.redis.pubsub_numsub("settleq:wake:app")[0][1])
    owner_harness.wait_for_branch(workspace.write("new", "x").commit)
    assert workspace.read("new").text == "x"


def test_owner_rejects_or_ignores_malformed_messages(owner_harness, workspace):
    redis = owner_harness.redis
    owner = owner_harness.start_owner()
    redis.rpush("settleq:reads:app", *MALFORMED_PAYLOADS)
    for payload in [*MALFORMED_PAYLOADS, b'{"operation": "no such id", "status": "admitted"}']:
        redis.publish("settleq:wake:app", payload)
    for index, (fields, expected_code) in enumerate(INVALID_READ_REQUESTS):
        redis.rpush("settleq:reads:app", json.dumps({"type": "read", "id": f"r{index}"} | fields))
        _, response = wait_until(lambda key=f"settleq:read:r{index}": redis.blpop([key], 1))
        assert json.loads(response)["code"] == expected_code, fields
    assert workspace.write("new", "x").changed
    assert "Traceback" not in owner.log.read_text()


def test_read_is_unavailable_rather_than_not_found_when_object_is_missing(owner_harness, workspace):
    object_path = get_loose_object_path(owner_harness.path, "main:dir")
    backup_path = object_path.rename(owner_harness.path / "backup")
    owner_harness.start_owner()
    with pytest.raises(UnavailableError, match="git fsck"):
        workspace.read("dir/é")
    with pytest.raises(UnavailableError, match="git fsck"):
        workspace.list(recursive=True)
    assert workspace.read("log").text == "end"
    backup_path.rename(object_path)
