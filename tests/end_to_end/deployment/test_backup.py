"""Backup and restore, with the commands in docs/deploying.md."""

import os
import shutil
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

from settleq import Workspace
from tests.end_to_end.deployment.common import SEARCH_PATH, run_documented_block
from tests.support.deployment import Deployment
from tests.support.git import assert_fsck_passes, make_repository, run_git
from tests.support.ledger import LedgerHarness
from tests.support.processes import PROJECT_ROOT
from tests.support.servers import PostgresServer
from tests.support.waiting import wait_until


class SqliteDatabase:
    heading = "SQLite"

    def __init__(self, directory):
        self.shell_variables = {"LEDGER": directory / "ledger.db"}
        self.admin_url = self.worker_url = f"sqlite:///{directory}/ledger.db"

    def prepare_restore(self):
        """Do nothing: the documented commands must themselves replace the old files."""


class PostgresDatabase:
    heading = "PostgreSQL"

    def __init__(self, server):
        self._server = server
        self.admin_url = server.build_url("settleq", "settleq_admin")
        self.worker_url = server.build_url("settleq", "settleq_worker")
        search_path = f"{server.find_tool('pg_dump').parent}:{SEARCH_PATH}"
        self.shell_variables = {"ADMIN_URL": self.admin_url, "PATH": search_path}
        self._create_database_and_roles()

    def prepare_restore(self):
        """Recreate the database and its roles, as on a new server but without a second `initdb`."""
        self._server.drop_database(self.admin_url)
        self._server.execute_sql("DROP ROLE settleq_admin, settleq_worker, settleq_auditor")
        self._create_database_and_roles()

    def _create_database_and_roles(self):
        passwords = {f"SETTLEQ_{role}_PASSWORD": role for role in ("ADMIN", "WORKER", "AUDITOR")}
        script = PROJECT_ROOT / "compose/roles.sql"
        argv = [self._server.find_tool("psql"), "-Xq", "-f", script, self._server.build_url()]
        subprocess.run(argv, env=os.environ | passwords, check=True)


@pytest.fixture
def database(dialect, tmp_path):
    """An empty database. Roles are global to a PostgreSQL server, so that server is not shared."""
    if dialect == "sqlite":
        yield SqliteDatabase(tmp_path)
        return
    with PostgresServer() as server:
        yield PostgresDatabase(server)


@pytest.fixture
def deployment(database, redis_server, tmp_path):
    """A deployment on the migrated `database`, whose workers connect with the worker role."""
    LedgerHarness(database.admin_url).close()
    ledger = SimpleNamespace(url=database.worker_url)
    with closing(Deployment(redis_server, ledger, tmp_path)) as deployment:
        yield deployment


@pytest.fixture
def workspace(deployment):
    with deployment.create_client() as client:
        yield Workspace("app", client=client)


def test_restore_retains_backed_up_operations_and_reruns_later_ones(
    database, deployment, workspace, tmp_path
):
    repository = make_repository(tmp_path / "app", {"a.txt": "one"})
    backup_directory = tmp_path / "backup"
    backup_directory.mkdir()
    paths = {"BACKUP": backup_directory, "REPOSITORY": repository}

    def spawn_owner():
        return deployment.spawn("-m", "settleq", "owner", repository)

    def wait_for_branch(change):
        wait_until(lambda: run_git(repository, "rev-parse", "settleq/app") == change.commit)

    worker, owner = deployment.start_worker(), spawn_owner().wait_for_log("Serving")
    backed_up_change = workspace.edit("a.txt", "one", "two", operation="backed-up")
    run_documented_block(database.heading, 0, **paths, **database.shell_variables)
    lost_change = workspace.edit("a.txt", "two", "three", operation="lost")
    wait_for_branch(lost_change)
    owner.terminate()
    owner.wait()
    run_documented_block("The repository", 0, **paths)

    worker.kill()  # SQLite's -wal file remains, and contains the commits after the backup.
    worker.wait()
    deployment.redis.flushall()
    shutil.rmtree(repository)
    database.prepare_restore()
    output = run_documented_block(database.heading, 1, **paths, **database.shell_variables)
    assert "all sound" in output
    run_documented_block("The repository", 1, **paths)
    assert run_git(repository, "status", "--porcelain") == ""

    deployment.start_worker()
    spawn_owner().wait_for_log("git branch -m settleq/app saved").wait_for_exit()
    run_documented_block("After a restore", 0, **paths)
    spawn_owner().wait_for_log("Serving")
    wait_for_branch(backed_up_change)
    adopted_change = workspace.edit("a.txt", "one", "two", operation="backed-up")
    assert (adopted_change.adopted, adopted_change.commit) == (True, backed_up_change.commit)
    rerun_change = workspace.edit("a.txt", "two", "three", operation="lost")
    assert (rerun_change.adopted, rerun_change.revision) == (False, lost_change.revision)
    wait_for_branch(rerun_change)
    assert run_git(repository, "rev-parse", "saved") == lost_change.commit
    assert_fsck_passes(repository)
