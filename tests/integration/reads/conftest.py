"""A served repository with every kind of file that reads must handle."""

import pytest

from settleq import Client, Workspace
from settleq.local_stack import LocalStack
from tests.integration.reads.sample_files import FILES
from tests.support.git import commit_entries, make_repository, run_git


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    repository = make_repository(tmp_path_factory.mktemp("reads") / "app", FILES)
    run_git(repository, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},opaque/module")
    commit_entries(repository, {"opaque/link": ("120000", b"../lib")})
    return repository


@pytest.fixture(scope="session")
def home(repository):
    """The home of a local stack that serves `repository` as the workspace `app`."""
    with LocalStack(repository.with_name("home")) as stack:
        stack.serve(repository, "app")
        yield stack.home.path


@pytest.fixture
def workspace(home):
    with Client(home=home) as client:
        yield Workspace("app", client)
