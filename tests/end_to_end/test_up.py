"""`settleq up` and `settleq demo`, which run the local stack."""

import os
import signal
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import rq
from redis import Redis

from settleq import Client, UnavailableError, Workspace
from settleq.git.repository import Repository
from settleq.internal.file_lock import FileLock
from settleq.owner.journal import Journal
from settleq.settings import Home
from tests.support.deployment import run_cli
from tests.support.git import make_repository, run_git
from tests.support.processes import ForkedProcess, run_python
from tests.support.waiting import wait_until


@pytest.fixture
def run_stack(tmp_path_factory):
    """A context manager that runs `settleq up` on its arguments, and yields the ready process."""

    @contextmanager
    def run_up(*repositories, cwd=None):
        argv = ["-m", "settleq", "up", *map(str, repositories)]
        log_directory = tmp_path_factory.mktemp("up")
        stdout, stderr = log_directory / "stdout", log_directory / "stderr"
        process = ForkedProcess(run_python, argv, dict(os.environ), stdout, stderr=stderr, cwd=cwd)
        try:
            wait_until(lambda: "\n" in stdout.read_text() or process.poll() is not None, 60)
            assert "ready" in stdout.read_text().partition("\n")[0], stderr.read_text()
            yield process
        finally:
            process.terminate()
            process.wait(60)

    return run_up


def open_workspace(client):
    return client.open("w", repository="r", commit="a" * 40, tree="b" * 40)


def list_child_pids():
    redis = Redis.from_url(Home().redis_url)
    return [redis.info()["process_id"], *(worker.pid for worker in rq.Worker.all(redis))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


@pytest.mark.parametrize(
    "directory_name", ["home", "with space?#%20" + "-deep" * 20], ids=["plain", "long-and-escaped"]
)
def test_up_is_discoverable_private_and_persistent(
    run_stack, directory_name, tmp_path, monkeypatch
):
    home_directory = tmp_path / directory_name
    monkeypatch.setenv("SETTLEQ_HOME", str(home_directory))
    with run_stack():
        head = open_workspace(Client()).head
        second_run = run_cli("up")
        assert (second_run.returncode, "already running" in second_run.stderr) == (2, True)
        get_config = Redis.from_url(Home().redis_url).config_get
        assert get_config("appendonly") | get_config("port") == {"appendonly": "yes", "port": "0"}
        paths = [home_directory, *home_directory.rglob("*")]
        assert [path for path in paths if path.stat().st_mode & 0o077] == []
    with pytest.raises(UnavailableError, match="settleq up"):
        Client().current("w")
    with run_stack():
        assert Client().current("w").head == head
    assert list(tmp_path.iterdir()) == [home_directory]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_children_exit_when_up_exits(run_stack, stop_signal):
    with run_stack() as process:
        pids = list_child_pids()
        assert [is_running(pid) for pid in pids] == [True, True]
        process.send_signal(stop_signal)
        wait_until(lambda: not any(map(is_running, pids)))


def test_up_restarts_killed_children(run_stack):
    with run_stack():
        client = Client()
        head = open_workspace(client).head
        for pid in list_child_pids():
            os.kill(pid, signal.SIGKILL)
        assert client.current("w").head == head


def test_up_serves_repositories_and_resumes_after_restart(run_stack, tmp_path):
    app, lib = (make_repository(tmp_path / name, {"f": name}) for name in ("app", "lib"))
    with run_stack(".", "../lib", app, cwd=app):
        Workspace("app").edit("f", "app", "one")
        assert Workspace("lib").read("f").text == "lib"
    with run_stack(app):
        change = Workspace("app").edit("f", "one", "two")
        wait_until(lambda: run_git(app, "rev-parse", "settleq/app") == change.commit)
    assert run_git(app, "rev-list", "--count", "settleq/app") == "3"
    assert (run_git(app, "status", "--porcelain"), (lib / "f").read_text()) == ("", "lib")


@pytest.mark.parametrize("stage", ["Redis", "standby"])
def test_up_stops_on_sigterm_during_start_up_when_repository_is_served(tmp_path, stage):
    repository = Repository(make_repository(tmp_path / "app", {}))
    argv = ["-m", "settleq", "up", str(repository.path)]
    journal_path = repository.get_state_directory("app") / "journal"
    with closing(Journal(journal_path, repository.permissions)) as journal:
        assert journal.try_lock()  # This is what another owner holds.
        process = ForkedProcess(run_python, argv, dict(os.environ), tmp_path / "log")
        try:
            if stage == "standby":
                process.wait_for_log(f"Another owner is serving {repository.path}")
            else:
                wait_until((Home().path / "redis.log").exists)
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
    assert not process.count_log_matches("ready")
    with FileLock(Home().lock_path) as home_lock:
        assert home_lock.try_acquire(), "a child process is still running"


def test_up_rejects_colliding_and_missing_repositories(tmp_path):
    colliding_paths = [make_repository(tmp_path / parent / "app", {}) for parent in "ab"]
    for paths, expected_message in [
        (colliding_paths, "Two repositories"),
        ([tmp_path / "missing"], "missing"),
    ]:
        result = run_cli("up", *paths)
        assert (result.returncode, expected_message in result.stderr) == (2, True)


def test_up_reports_error_when_redis_is_not_installed(tmp_path):
    result = run_cli("up", env={"PATH": str(tmp_path)})
    assert (result.returncode, "redis-server" in result.stderr) == (2, True)


def test_demo_passes_when_environment_names_another_deployment():
    environment = {"SETTLEQ_REDIS_URL": "unix:///nonexistent", "SETTLEQ_QUEUE": "x"}
    result = run_cli("demo", env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Every check passed" in result.stdout
