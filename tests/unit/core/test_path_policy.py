"""Operations that were recorded under an earlier path policy."""

from settleq.core.rules import artifacts
from tests.support.commands import build_open, build_write
from tests.support.ledger import build_settlement, summarize_reply


def test_admit_adopts_and_settles_name_that_only_earlier_policy_allowed(ledger, monkeypatch):
    admission = build_write("old", "", path="aux .c")
    ledger.send(build_open())
    with monkeypatch.context() as patch:
        patch.setattr(artifacts, "validate_new_input", lambda _: None)
        ledger.send(admission)
    commands = build_settlement(ledger, "old"), admission, admission | {"operation": "new"}
    summaries = [summarize_reply(ledger.send(command)) for command in commands]
    assert summaries == ["settled", "settled adopted", "rejected bad_path"]
