"""One Redis and one worker for all checkout tests. Each test serves a repository of its own."""

import shutil
from contextlib import closing
from types import SimpleNamespace
from uuid import uuid4

import pytest

from tests.support.checkout import LINES, CheckoutHarness
from tests.support.deployment import Deployment
from tests.support.git import GIT_ENVIRONMENT
from tests.support.servers import RedisServer

FILES = {
    "a.txt": LINES,
    "src/b.py": LINES.upper(),
    "logo.png": b"\x89PNG\0",
    ".gitignore": "*.log\n",
}


@pytest.fixture(scope="session")
def shared_deployment(tmp_path_factory, sqlite_template):
    directory = tmp_path_factory.mktemp("checkouts")
    ledger = SimpleNamespace(url=f"sqlite:///{shutil.copy(sqlite_template, directory)}")
    with RedisServer() as redis, closing(Deployment(redis, ledger, directory)) as deployment:
        deployment.start_worker()
        yield deployment


@pytest.fixture
def harness(shared_deployment, tmp_path, monkeypatch):
    """A harness that serves `FILES`. Its owner has a Git home of its own, in `owner-home`."""
    for name, value in GIT_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "owner-home"))
    with shared_deployment.create_client() as client:
        harness = CheckoutHarness(shared_deployment, client, tmp_path)
        harness.serve_repository(FILES, f"app-{uuid4().hex[:8]}")
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "agent-home"))
        yield harness
        harness.owner.kill()


@pytest.fixture
def root(harness):
    """A checkout of revision 1."""
    return harness.create_checkout()
