"""A pytest plugin, which pytest loads through an entry point wherever settleq is installed."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

# pytest reads every attribute of a plugin, which would resolve a `lazy import` and load SQLAlchemy
# in test suites that never use the fixture.
if TYPE_CHECKING:
    from settleq.local_stack import LocalStack


@pytest.fixture
def settleq_stack(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[LocalStack]:
    """Run a private stack, and point `Client()` and the command line at it through the environment.

    Call its `serve` method to add a repository.
    """
    from settleq.local_stack import LocalStack

    for name in [name for name in os.environ if name.startswith("SETTLEQ_")]:
        monkeypatch.delenv(name)
    with LocalStack(tmp_path_factory.mktemp("settleq")) as stack:
        for name, value in stack.environment.items():
            monkeypatch.setenv(name, value)
        yield stack
