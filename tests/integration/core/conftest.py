"""Fixtures that run the rule scenarios of tests/unit/core on SQLite and on PostgreSQL."""

from contextlib import closing

import pytest

from settleq.ledger.tables import PROJECTIONS
from tests.support.ledger import LedgerHarness, dump_tables, shift_clock
from tests.unit.core.scenario_runner import runner  # noqa: F401


class SqlLedgerHarness(LedgerHarness):
    """A `LedgerHarness` that also has the remaining methods of `InMemoryLedgerHarness`."""

    def shift_clock(self, offset_seconds):
        shift_clock(self, offset_seconds)

    def dump_facts(self):
        return dump_tables(self, "facts")

    def clear_artifact_body(self, artifact_id):
        self.execute_sql("UPDATE artifacts SET body = NULL WHERE id = :id", id=artifact_id)

    def restart_and_rebuild(self):
        """Verify the ledger, delete its projections, reconnect, and rebuild identical rows."""
        tables_before = dump_tables(self)
        assert self.verify() == []
        for table in PROJECTIONS:
            self.execute_sql(f"DELETE FROM {table.name}")
        self.close()
        super().__init__(self.url)
        self.rebuild()
        assert dump_tables(self) == tables_before


@pytest.fixture
def ledger(ledger):
    with closing(SqlLedgerHarness(ledger.url, migrate=False)) as harness:
        yield harness
