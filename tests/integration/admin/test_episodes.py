import pytest

from settleq.admin.episodes import recover_stale_episodes, resolve_session, transition_episode
from settleq.protocol.episodes import Labels, ProviderSession
from settleq.protocol.errors import ArgumentError, RefusedError
from tests.support.commands import build_open, build_transition
from tests.support.ledger import HOUR_SECONDS, shift_clock

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])

SESSION = ProviderSession("provider", "s")


def open_in_session(ledger, episode_id):
    labels = {"session": {"provider": SESSION.provider, "id": SESSION.id}}
    ledger.send(build_transition("open", episode=episode_id, labels=labels))


@sqlite_only
def test_resolve_session_prefers_active_episode_then_latest(ledger):
    ledger.send(build_open())
    with pytest.raises(ArgumentError, match="0 active episodes"):
        resolve_session(ledger.database, "w", SESSION)
    open_in_session(ledger, "older")
    open_in_session(ledger, "newer")
    with pytest.raises(ArgumentError, match="2 active episodes"):
        resolve_session(ledger.database, "w", SESSION)
    ledger.send(build_transition("close", episode="newer"))
    assert resolve_session(ledger.database, "w", SESSION).id == "older"
    ledger.send(build_transition("close", episode="older"))
    assert resolve_session(ledger.database, "w", SESSION).id == "newer"


@sqlite_only
def test_transition_episode_finds_episode_by_session(settings, client, ledger):
    def apply_action(action):
        return transition_episode(settings, client, "w", None, action, labels=Labels(SESSION))

    ledger.send(build_open())
    with pytest.raises(ArgumentError, match="`episode_id` is required"):
        apply_action("open")
    open_in_session(ledger, "e")
    with pytest.raises(RefusedError, match="is open, so it cannot recover"):
        apply_action("recover")
    assert [apply_action("close").was_already_closed for _ in range(2)] == [False, True]


@sqlite_only
def test_recover_stale_episodes_closes_only_those_of_the_session(client, ledger):
    shift_clock(ledger, -HOUR_SECONDS)
    ledger.send_batch(build_open(), build_transition("open", episode="other"))
    open_in_session(ledger, "e")
    shift_clock(ledger, HOUR_SECONDS)
    (episode,) = recover_stale_episodes(ledger.database, client, "w", session=SESSION)
    assert (episode.id, episode.closed_by) == ("e", "recover")
    assert client.episode("w", "other").state == "open"


def test_transition_episode_adopts_by_session_when_episodes_have_changed(settings, client, ledger):
    def apply_action(action):
        return transition_episode(
            settings, client, "w", None, action, labels=Labels(SESSION), transition_id=action
        ).reply

    # Another session has used the same transition ids.
    ledger.send_batch(build_open(), build_transition("open"), build_transition("close"))
    open_in_session(ledger, "first")
    with pytest.raises(RefusedError):
        apply_action("recover")
    apply_action("checkpoint")
    ledger.send(build_transition("resume", episode="first", labels={"task": "no-session"}))
    open_in_session(ledger, "second")
    assert apply_action("close").episode.id == "second"
    open_in_session(ledger, "third")
    open_in_session(ledger, "fourth")

    fact_count = len(ledger.list_log_entries())
    for action, episode_id in [("checkpoint", "first"), ("close", "second")]:
        reply = apply_action(action)
        assert (reply.adopted, reply.episode.id) == (True, episode_id)
    with pytest.raises(RefusedError):
        apply_action("recover")
    assert len(ledger.list_log_entries()) == fact_count
