"""The runner of scenario steps, each a command and the summary of its expected reply."""

import pytest

from tests.support.commands import build_get, build_open
from tests.support.ledger import send_and_summarize, summarize_reply


class ScenarioRunner:
    """The open workspace `w` in `ledger`, with a record of the write commands that it accepted."""

    def __init__(self, ledger):
        self.ledger = ledger
        self._accepted_writes = []
        ledger.send(build_open())

    def assert_replies(self, *steps):
        """Send `steps` in one transaction, check each reply, and return the last reply."""
        commands, expected = map(list, zip(*steps, strict=True))
        replies = self.ledger.send_batch(*commands)
        actual = list(map(summarize_reply, replies))
        assert actual == expected, f"got {actual}, expected {expected}"
        self._accepted_writes += [
            command
            for command, summary in steps
            if command["type"] != "get" and not summary.startswith("rejected")
        ]
        return replies[-1]

    def fetch_current(self):
        return self.ledger.send(build_get())

    def assert_late_duplicates_record_nothing(self):
        """Send every accepted write again, in reverse order."""
        facts_before = self.ledger.dump_facts()
        for summary in send_and_summarize(self.ledger, *reversed(self._accepted_writes)):
            assert summary.endswith(("adopted", "already_closed")), f"a duplicate got {summary}"
        assert self.ledger.dump_facts() == facts_before, "a duplicate changed the facts"


@pytest.fixture
def runner(ledger):
    """A `ScenarioRunner`. Teardown rebuilds the projections, and then sends late duplicates."""
    scenario_runner = ScenarioRunner(ledger)
    yield scenario_runner
    ledger.restart_and_rebuild()
    scenario_runner.assert_late_duplicates_record_nothing()
