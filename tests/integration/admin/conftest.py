import pytest

from settleq.settings import Settings
from tests.support.commands import KEYS


@pytest.fixture
def settings(deployment, monkeypatch):
    """The settings of `deployment`, with the owner keys in the environment."""
    monkeypatch.setenv("SETTLEQ_OWNER_KEYS", KEYS)
    return Settings(deployment.redis_server.url, deployment.ledger.url)


@pytest.fixture
def client(deployment):
    """A client of `deployment`, which has a running worker."""
    deployment.start_worker()
    with deployment.create_client() as client:
        yield client
