"""Fixtures that run the rule scenarios in memory.

tests/integration/core imports the same scenario modules, and runs them on both databases. So a
scenario may use only the methods that both harnesses have.
"""

import pytest

from tests.support.in_memory_ledger import InMemoryLedgerHarness
from tests.unit.core.scenario_runner import runner  # noqa: F401


@pytest.fixture
def ledger():
    return InMemoryLedgerHarness()
