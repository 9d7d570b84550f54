"""Scenarios for pauses, and for rewind, undo and rebase."""

import pytest

from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_move,
    build_open,
    build_pause,
    build_unpause,
    make_deadline,
    make_object_id,
)
from tests.support.ledger import HOUR_SECONDS, build_settlement

REVISION_1_TREE = make_object_id("t")
REVISION_2_TREE = make_object_id("tree", "w", "edit")
WRONG_SECRET = "x" * 32


def create_second_revision(runner):
    runner.assert_replies((build_admit("edit"), "admitted"))
    runner.assert_replies((build_settlement(runner.ledger, "edit"), "settled"))


def build_head_move(runner, kind, operation_id, **fields):
    """Build a move from the current head: a rewind to revision 1, or else to revision 2's tree."""
    defaults = {"head": runner.fetch_current()["head"], "tree": REVISION_2_TREE}
    if kind == "rewind":
        defaults |= {"tree": REVISION_1_TREE, "revision": 1}
    return build_move(kind, operation_id, **defaults | fields)


def test_pause_shares_wait_queue_and_unpause_releases_only_its_pause(runner):
    ledger, head = runner.ledger, runner.fetch_current()["head"]
    runner.assert_replies(
        (build_pause("p"), "paused"),
        (build_admit("a"), "waiting"),
        (build_pause("cancelled"), "waiting"),
        (build_pause("expiring", deadline=make_deadline(HOUR_SECONDS)), "waiting"),
        (build_pause("q"), "waiting"),
        (build_admit("with-base", base=head), "refused busy"),
        (build_cancel("cancelled"), "refused cancelled"),
        (build_cancel("early"), "refused cancelled"),
        (build_unpause("cancelled"), "rejected not_admitted"),
        (build_unpause("q"), "rejected not_admitted"),
        (build_unpause("p", token="key-q"), "rejected bad_proof"),
        (build_pause("a"), "rejected conflict"),
        (build_open("other"), "opened"),
        (build_admit("a", "other"), "admitted"),
        (build_get("p"), "paused"),
    )
    assert ledger.send(build_pause("early"))["code"] == "cancelled"
    assert ledger.send(build_cancel("p"))["status"] == "paused"
    ledger.restart_and_rebuild()
    runner.assert_replies(
        (build_unpause("p"), "unpaused"), (build_unpause("a"), "rejected not_admitted")
    )
    ledger.shift_clock(2 * HOUR_SECONDS)
    current = runner.assert_replies(
        (build_settlement(ledger, "a", kind="no_workspace_change"), "settled"),
        (build_get("expiring"), "refused expired"),
        (build_unpause("p"), "unpaused adopted"),
        (build_pause("p"), "unpaused adopted"),
        (build_get(), "current"),
    )
    assert (current["reserved_by"], current["paused"], current["head"]) == ("q", True, head)


def test_signed_unpause_ends_only_the_pause_with_its_dispatch(runner):
    dispatch = runner.assert_replies((build_pause("p"), "paused"))["dispatch"]
    runner.assert_replies(
        (build_pause("q"), "waiting"),
        (build_unpause("p", dispatch=dispatch, secret=WRONG_SECRET), "rejected bad_proof"),
        (build_unpause("p", dispatch="other"), "rejected mismatch"),
        (build_unpause("p", dispatch=dispatch), "unpaused"),
        (build_unpause("p"), "unpaused adopted"),
        (build_unpause("q", dispatch=dispatch), "rejected mismatch"),
        (build_get("q"), "paused"),
    )


@pytest.mark.parametrize("kind", ["rewind", "undo", "rebase"])
def test_move_requires_proof_current_head_and_idle_workspace_or_pause_token(runner, kind):
    create_second_revision(runner)
    stale_head = runner.fetch_current()["head"]
    runner.assert_replies((build_head_move(runner, "rewind", "undoable"), "moved"))
    head = runner.fetch_current()["head"]
    moved_head = runner.assert_replies(
        (build_head_move(runner, kind, "m", secret=WRONG_SECRET), "rejected bad_proof"),
        (build_head_move(runner, kind, "m", commit=head["commit"]), "rejected mismatch"),
        (build_head_move(runner, kind, "stale", head=stale_head), "refused stale_base"),
        (build_pause("p"), "paused"),
        (build_admit("a"), "waiting"),
        (build_head_move(runner, kind, "no-token"), "refused busy"),
        (build_head_move(runner, kind, "wrong-token", token="key-q"), "refused busy"),
        (build_head_move(runner, kind, "no-token", token="key-p"), "rejected conflict"),
        (build_head_move(runner, kind, "m", token="key-p"), "moved"),
    )["head"]
    assert (moved_head["epoch"], moved_head["revision"]) == (2 if kind == "rebase" else 1, 4)
    admitted = runner.assert_replies((build_unpause("p"), "unpaused"), (build_get("a"), "admitted"))
    assert admitted["base"] == moved_head
    runner.assert_replies(
        (build_head_move(runner, kind, "during-edit", token="key-p"), "refused busy"),
        (build_settlement(runner.ledger, "a", kind="no_workspace_change"), "settled"),
        (build_head_move(runner, kind, "during-edit", token="key-p"), "refused busy adopted"),
        (build_admit("old-base", base=head), "refused stale_base"),
    )
    assert runner.assert_replies((build_get(revision=2), "past"))["head"] == stale_head


def test_rewind_and_undo_must_match_history(runner):
    create_second_revision(runner)
    runner.assert_replies(
        (build_head_move(runner, "undo", "early"), "refused no_offer"),
        *(
            (build_head_move(runner, "rewind", "r", **fields), "rejected mismatch")
            for fields in [
                {"tree": REVISION_2_TREE},
                {"tree": REVISION_2_TREE, "revision": 2},
                {"commit": make_object_id("c")},
            ]
        ),
        (build_head_move(runner, "rewind", "r"), "moved"),
    )
    runner.assert_replies(
        (build_head_move(runner, "undo", "u", tree=REVISION_1_TREE), "rejected mismatch")
    )
    assert runner.fetch_current()["undo"] == 2


@pytest.mark.parametrize("next_write", ["no_workspace_change", "undo", "rebase"])
def test_undo_revision_persists_until_next_admission_or_move(runner, next_write):
    create_second_revision(runner)
    runner.assert_replies((build_head_move(runner, "rewind", "r"), "moved"))
    runner.assert_replies(
        (build_pause("p"), "paused"),
        (build_admit("a"), "waiting"),
        (build_cancel("a"), "refused cancelled"),
        (build_unpause("p"), "unpaused"),
    )
    runner.ledger.restart_and_rebuild()
    assert runner.fetch_current()["undo"] == 2
    if next_write == "no_workspace_change":
        runner.assert_replies((build_admit("b"), "admitted"), (build_cancel("b"), "admitted"))
        runner.assert_replies((build_settlement(runner.ledger, "b", kind=next_write), "settled"))
    else:
        runner.assert_replies((build_head_move(runner, next_write, "m"), "moved"))
    runner.ledger.restart_and_rebuild()
    runner.assert_replies((build_head_move(runner, "undo", "late"), "refused no_offer"))
