"""Scenarios for `get` with a `revision`."""

from tests.support.commands import build_admit, build_get, build_open, build_settle


def test_get_revision_returns_head_of_each_revision(ledger):
    heads = [ledger.send(build_open())["head"]]
    for index, kind in enumerate(
        ["no_workspace_change", "successor", "operation_failed_no_effect", "successor", "successor"]
    ):
        admitted = ledger.send(build_admit(f"op{index}"))
        settled, past = ledger.send_batch(
            build_settle(f"op{index}", admitted, kind=kind), build_get(revision=len(heads) + 1)
        )
        assert past.get("head") == settled["committed_successor"]
        if "head" in past:
            heads.append(past["head"])
    ledger.send_batch(build_admit("holder"), build_open("other"))
    log_entries = ledger.list_log_entries()
    ledger.rebuild()
    assert ledger.send_batch(*(build_get(revision=revision) for revision in range(1, 5))) == [
        {"status": "past", "adopted": False, "head": head} for head in heads
    ]
    for command in (
        build_get(revision=5),
        build_get(revision=10**30),
        build_get(workspace="other", revision=2),
    ):
        assert ledger.send(command)["status"] == "unknown"
    assert ledger.list_log_entries() == log_entries


def test_get_revision_is_rejected_when_invalid(ledger):
    ledger.send(build_open())
    malformed_commands = [
        *(build_get(revision=revision) for revision in (0, -1, "1", True, 1.5)),
        build_get("op", revision=1),
    ]
    assert {reply["code"] for reply in ledger.send_batch(*malformed_commands)} == {"malformed"}
    assert ledger.send(build_get(workspace="missing", revision=1))["code"] == "unknown_workspace"
