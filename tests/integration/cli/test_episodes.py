import pytest

from settleq.core.episode_state import TRANSITIONS
from tests.support.commands import build_open, build_transition
from tests.support.deployment import parse_json_lines
from tests.support.ledger import HOUR_SECONDS, shift_clock

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


def test_machine_prints_transitions_as_json_and_mermaid(run_in_process):
    episode, operation = parse_json_lines(run_in_process("machine --json").out)
    assert {transition["on"] for transition in episode["transitions"]} == set(TRANSITIONS)
    assert {"from": "waiting", "on": "paused", "to": "paused"} in operation["transitions"]
    mermaid = run_in_process("machine episode").out
    assert "stateDiagram-v2\n    [*] --> open: open\n" in mermaid
    assert mermaid.count("-->") == 7


@sqlite_only
def test_episode_is_found_by_provider_and_session(run_in_process, running_deployment):
    running_deployment.ledger.send(build_open())
    assert run_in_process("episodes w") == ("", "No episode was found.\n")
    for episode_id in "ab":
        run_in_process(f"episode open w {episode_id} --provider {episode_id} --session s")
    run_in_process("episode detach w --provider b --session s --task t")
    listing = run_in_process("episodes w --provider b --session s").out
    assert "b  0 edits  session b/s  task t\n" in listing
    assert "cannot close. It can resume or recover." in run_in_process("episode close w b", 1).err
    assert "--provider" in run_in_process("episode close w --session s", 2).err
    assert "EPISODE is required" in run_in_process("episode close w", 2).err

    close = "episode close w --provider a --session s --id hook"
    assert run_in_process(close).out == "Episode a is closed.\n"
    for retry in (close, "episode close w a", "episode open w a --provider a --session s"):
        assert "Episode a is already closed" in run_in_process(retry).out


@sqlite_only
def test_episodes_recover_closes_only_stale_episodes(run_in_process, running_deployment, ledger):
    shift_clock(ledger, -HOUR_SECONDS)
    ledger.send_batch(
        build_open(),
        *(build_transition("open", episode=name) for name in ("active", "crashed", "detached")),
        build_transition("detach", episode="detached"),
    )
    run_in_process("episode checkpoint w active")
    assert run_in_process("episodes w --recover --stale-after 2h").err == "Recovered 0 episodes.\n"

    output = run_in_process("episodes w --recover --json")
    summaries = parse_json_lines(output.out)
    assert list(summaries[0]) == ["episode", "edits", "last_sign_of_life", "freshness"]
    assert [(row["freshness"], row["episode"].get("closed_by")) for row in summaries] == [
        ("fresh", None),
        ("unknown", "recover"),
        ("unknown", "recover"),
    ]
    assert output.err == "Recovered 2 episodes.\n"
