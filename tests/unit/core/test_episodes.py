"""Scenarios for episode transitions."""

from typing import get_args

import pytest

from settleq.protocol.episodes import EpisodeAction
from tests.support.commands import build_admit, build_get, build_open, build_pause, build_transition
from tests.support.ledger import HOUR_SECONDS, build_settlement

SETUP_ACTIONS_BY_STATE = {
    None: [],
    "open": ["open"],
    "detached": ["open", "detach"],
    "closed": ["open", "close"],
}
ALLOWED_TRANSITIONS = {
    (None, "open"): "open",
    ("open", "resume"): "open",
    ("open", "checkpoint"): "open",
    ("open", "detach"): "detached",
    ("open", "close"): "closed",
    ("detached", "resume"): "open",
    ("detached", "recover"): "closed",
}
DISALLOWED_REPLY_BY_STATE = {
    None: "rejected unknown_episode",
    "open": "refused bad_transition",
    "detached": "refused bad_transition",
    "closed": "already_closed",
}


def create_detached_episodes(runner):
    """Open four episodes, and detach them an hour later, after the activity that each id names."""
    ledger, episode_ids = runner.ledger, ["Idle", "checkpoint", "edit", "failure"]

    def transition_all(action):
        runner.assert_replies(
            *(
                (build_transition(action, episode=episode_id), "episode")
                for episode_id in episode_ids
            )
        )

    transition_all("open")
    ledger.send_batch(build_open("w2"), build_transition("open", workspace="w2"))
    ledger.shift_clock(HOUR_SECONDS)
    for episode_id, kind in [("edit", "successor"), ("failure", "operation_failed_no_effect")]:
        runner.assert_replies((build_admit(episode_id, episode=episode_id), "admitted"))
        runner.assert_replies((build_settlement(ledger, episode_id, kind=kind), "settled"))
    reply = runner.assert_replies((build_transition("checkpoint", episode="checkpoint"), "episode"))
    assert reply["episode"]["head"] == runner.fetch_current()["head"]
    transition_all("detach")


@pytest.mark.parametrize(
    "labels",
    [None, {"task": "t", "session": {"provider": "p", "id": "s"}}],
    ids=["no_labels", "labels"],
)
def test_transition_follows_state_machine_for_every_state_and_action(runner, labels):
    cases = {
        f"{state}-{action}": (state, action)
        for state in SETUP_ACTIONS_BY_STATE
        for action in get_args(EpisodeAction)
    }
    for episode_id, (state, _) in cases.items():
        for setup_action in SETUP_ACTIONS_BY_STATE[state]:
            command = build_transition(setup_action, episode=episode_id, labels=labels)
            runner.assert_replies((command, "episode"))
    runner.ledger.shift_clock(HOUR_SECONDS)
    for episode_id, (state, action) in cases.items():
        is_allowed = (state, action) in ALLOWED_TRANSITIONS
        expected = "episode" if is_allowed else DISALLOWED_REPLY_BY_STATE[state]
        runner.assert_replies((build_transition(action, "x", episode_id), expected))
        episode = runner.ledger.send(build_get(episode=episode_id)).get("episode", {})
        assert episode.get("state") == ALLOWED_TRANSITIONS.get((state, action), state), episode_id


def test_transition_duplicate_is_adopted_and_refusal_is_final(runner):
    episode = runner.assert_replies(
        (build_transition("open"), "episode"),
        (build_transition("checkpoint"), "episode"),
        (build_transition("detach"), "episode"),
        (build_transition("close"), "refused bad_transition"),
        (build_transition("recover"), "refused still_alive"),
        (build_transition("resume"), "episode"),
        (build_transition("close"), "refused bad_transition adopted"),
        (build_transition("close", "detach"), "rejected conflict"),
        (build_transition("checkpoint"), "episode adopted"),
        (build_transition("detach"), "episode adopted"),
    )["episode"]
    assert (episode["state"], episode["checkpoints"]) == ("open", 1)
    closed_episode = runner.assert_replies((build_transition("close", "2"), "episode"))["episode"]
    runner.ledger.shift_clock(24 * HOUR_SECONDS)
    for step in [
        (build_transition("close", "2"), "episode adopted"),
        (build_transition("close", "3"), "already_closed"),
        (build_transition("open"), "already_closed adopted"),
    ]:
        assert runner.assert_replies(step)["episode"] == closed_episode


@pytest.mark.parametrize("committed_step_count", [0, 5, 9])
def test_close_refuses_waiters_and_keeps_reservation(runner, committed_step_count):
    steps = [
        (build_admit("early", episode="e"), "rejected unknown_episode"),
        (build_transition("open"), "episode"),
        (build_transition("open", episode="f"), "episode"),
        (build_admit("holder", episode="e"), "admitted"),
        (build_admit("z", episode="e"), "waiting"),
        (build_admit("other", episode="f"), "waiting"),
        (build_admit("m", episode="e"), "waiting"),
        (build_pause("p"), "waiting"),
        (build_admit("a", episode="e"), "waiting"),
        (build_transition("close"), "episode"),
        *((build_get(operation_id), "refused episode_closed") for operation_id in "zma"),
        (build_admit("late", episode="e"), "refused episode_closed"),
        (build_get("holder"), "admitted"),
    ]
    if committed_step_count:
        runner.assert_replies(*steps[:committed_step_count])
    assert not runner.assert_replies(*steps[committed_step_count:])["cancel_requested"]
    assert runner.fetch_current()["waiting"] == 2
    runner.assert_replies(
        (build_settlement(runner.ledger, "holder"), "settled"), (build_get("other"), "admitted")
    )


def test_recover_counts_edit_and_checkpoint_as_activity_but_not_detach(runner):
    create_detached_episodes(runner)
    for episode_id, expected in [
        ("Idle", "episode"),
        ("checkpoint", "refused still_alive"),
        ("edit", "refused still_alive"),
        ("failure", "episode"),
    ]:
        runner.assert_replies((build_transition("recover", episode=episode_id), expected))
