import pytest

from settleq.admin.recovery import force_unpause, recover_operation
from settleq.protocol.errors import ArgumentError, RejectedError
from tests.support.commands import build_admit, build_open, build_pause
from tests.support.ledger import build_queued_admissions, build_settlement, erase_subjects

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


@pytest.mark.parametrize(
    ("parameter", "value"), [("reason", " "), ("commit", ""), ("tree", ""), ("tree", "d" * 40)]
)
def test_recover_operation_rejects_invalid_argument_before_sending(parameter, value):
    arguments = {"actor": "Ada", "reason": "I checked", parameter: value}
    with pytest.raises(ArgumentError) as error_info:
        recover_operation(None, "w", "a", **arguments)
    assert error_info.value.parameter == parameter


@sqlite_only
def test_recover_operation_settles_only_the_holder(client, ledger):
    ledger.send_batch(*build_queued_admissions("ab"))
    attestation = {"actor": "Ada", "reason": "I checked"}
    with pytest.raises(RejectedError, match="waiting, not parked"):
        recover_operation(client, "w", "b", **attestation)
    no_effect = recover_operation(client, "w", "a", **attestation)
    assert (no_effect.committed_successor, no_effect.result["code"]) == (None, "recovered")
    committed = recover_operation(client, "w", "b", commit="c" * 40, tree="d" * 40, **attestation)
    assert committed.committed_successor.commit == "c" * 40


@sqlite_only
def test_recover_operation_adopts_only_the_same_outcome(client, ledger):
    def recover(operation_id, **outcome):
        return recover_operation(client, "w", operation_id, actor="Ada", reason="Why", **outcome)

    successor = {"commit": "c" * 40, "tree": "d" * 40}
    ledger.send_batch(*build_queued_admissions("abc"))
    assert [recover("a").adopted, recover("b", **successor).adopted] == [False, False]
    ledger.send(build_settlement(ledger, "c", kind="operation_failed_no_effect"))
    assert recover("a").adopted
    erase_subjects(ledger, "a", "b")
    assert [recover("a").adopted, recover("b", **successor).adopted] == [True, True]
    for operation_id, outcome in [
        ("a", successor),
        ("b", {}),
        ("b", successor | {"tree": "e" * 40}),
        ("c", {}),
    ]:
        with pytest.raises(RejectedError, match="settled, not parked"):
            recover(operation_id, **outcome)
    assert ledger.list_dead_letters() == []


@sqlite_only
def test_force_unpause_releases_only_a_pause(client, ledger):
    ledger.send(build_open())
    assert force_unpause(client, "w") is None
    ledger.send_batch(build_pause("p"), build_admit("a"))
    assert not force_unpause(client, "w").adopted
    assert force_unpause(client, "w") is None
    assert client.current("w").reserved_by == "a"
