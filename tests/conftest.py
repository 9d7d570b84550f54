import os
import shutil
import signal
from contextlib import closing, contextmanager

import pytest
from hypothesis import HealthCheck, settings

from tests.support.deployment import Deployment
from tests.support.git import assert_fsck_passes, make_repository
from tests.support.ledger import LedgerHarness
from tests.support.owner import OwnerHarness
from tests.support.servers import PostgresServer, RedisServer, get_database_name

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and every child process would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _isolate_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("SETTLEQ_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SETTLEQ_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def dialect(request):
    """A test that needs only one database narrows this with `parametrize("dialect", [...])`."""
    return request.param


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    """The path of a migrated SQLite database. A copy is much faster than a migration."""
    path = tmp_path_factory.mktemp("template") / "ledger.db"
    LedgerHarness(f"sqlite:///{path}").close()
    return path


@pytest.fixture(scope="session")
def postgresql_template(postgres):
    """The name of a migrated PostgreSQL database."""
    url = postgres.create_database()
    LedgerHarness(url).close()
    return get_database_name(url)


@contextmanager
def _create_database(request, dialect, directory, template=None):
    if dialect == "sqlite":
        if template:
            shutil.copy(template, directory / "ledger.db")
        yield f"sqlite:///{directory}/ledger.db"
        return
    server = request.getfixturevalue("postgres")
    url = server.create_database(template or "template1")
    yield url
    server.drop_database(url)


@pytest.fixture
def database_url(dialect, request, tmp_path):
    """The URL of an empty database."""
    with _create_database(request, dialect, tmp_path) as url:
        yield url


@pytest.fixture
def ledger(dialect, request, tmp_path):
    """A migrated ledger with no facts."""
    template = request.getfixturevalue(f"{dialect}_template")
    with (
        _create_database(request, dialect, tmp_path, template) as url,
        closing(LedgerHarness(url, migrate=False)) as harness,
    ):
        yield harness


@pytest.fixture
def deployment(redis_server, ledger, tmp_path):
    with closing(Deployment(redis_server, ledger, tmp_path)) as deployment:
        yield deployment


@pytest.fixture
def owner_harness(deployment, tmp_path):
    """A repository and a worker. After the test, the repository must pass `git fsck`."""
    repository = make_repository(tmp_path / "app", {"log": "end", "dir/é": "e"})
    harness = OwnerHarness(deployment, repository)
    with harness.client:
        yield harness
    deployment.close()
    assert_fsck_passes(repository)
