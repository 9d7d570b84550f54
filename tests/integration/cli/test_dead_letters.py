from base64 import b64decode

import pytest

from tests.support.commands import build_admit, build_open, make_deadline
from tests.support.deployment import parse_json_lines


@pytest.fixture
def dead_letter_ids(deployment):
    """The ids of an admission with a deadline, an open-ended one, and malformed JSON.

    The admissions were rejected before their workspace was opened, so a replay accepts them.
    """
    rejections = deployment.ledger.send_batch(
        build_admit("timed", deadline=make_deadline(600)), build_admit("open-ended"), b"{oops"
    )
    deployment.ledger.send(build_open())
    return [reply["dead_letter"] for reply in rejections]


def list_ids_with_cli(deployment, *options):
    output = deployment.run_cli("dlq", "list", "--json", *options).stdout
    return [dead_letter["id"] for dead_letter in parse_json_lines(output)]


def list_stored_ids(ledger):
    return [dead_letter.id for dead_letter in ledger.list_dead_letters()]


def test_replay_reports_each_outcome_and_exits_by_the_summary(deployment, ledger, dead_letter_ids):
    timed_id, open_ended_id, malformed_id = dead_letter_ids
    assert list_ids_with_cli(deployment) == dead_letter_ids
    dry_run = deployment.run_cli("dlq", "replay", "--all", "--dry-run")
    assert len(ledger.list_log_entries()) == 1

    replay = deployment.run_cli("dlq", "replay", "--all", input="y\n")
    applied, skipped, failing = replay.stdout.strip().splitlines()
    assert dry_run.stdout.splitlines() == [applied, skipped, failing]
    assert applied == f"{timed_id}  applied (admitted)"
    assert skipped.startswith(f"{open_ended_id}  skipped (open_ended)")
    assert f"`settleq dlq replay {open_ended_id}`" in skipped
    assert failing.startswith(f"{malformed_id}  failing (malformed)")
    for result in (dry_run, replay):
        assert result.returncode == 1
        assert "1 applied, 0 adopted, 1 skipped, 1 still failing." in result.stderr
    assert list_ids_with_cli(deployment) == [open_ended_id, malformed_id]

    only_skipped = deployment.run_cli("dlq", "replay", "--workspace", "w", "--yes", "--json")
    (outcome,) = parse_json_lines(only_skipped.stdout)
    assert list(outcome) == ["id", "reply", "outcome", "reason", "message"]
    assert (only_skipped.returncode, outcome["outcome"]) == (0, "skipped")

    by_id = deployment.run_cli("dlq", "replay", open_ended_id)
    assert (by_id.returncode, by_id.stdout) == (0, f"{open_ended_id}  applied (waiting)\n")
    assert list_ids_with_cli(deployment) == [malformed_id]


def test_show_suggests_only_its_own_options_when_nothing_is_selected(run_in_process):
    message = run_in_process("dlq show", expected_status=2).err
    assert message.endswith("Give ids from `settleq dlq list`, or a filter.\n")


@pytest.mark.parametrize("dialect", ["sqlite"])
@pytest.mark.parametrize(
    ("arguments", "answer", "exit_status", "message"),
    [
        pytest.param([], "", 2, "--all", id="no-selection"),
        pytest.param(["nonsense"], "", 2, "has the id 'nonsense'", id="unknown-id"),
        pytest.param(["--all"], "", 2, "--yes", id="no-answer"),
        pytest.param(["--all"], "n\n", 1, "Replay up to 3 dead letters?", id="declined"),
    ],
)
def test_replay_changes_nothing_when_unconfirmed(
    deployment, ledger, dead_letter_ids, arguments, answer, exit_status, message
):
    result = deployment.run_cli("dlq", "replay", *arguments, input=answer)
    assert result.returncode == exit_status
    assert message in result.stderr
    assert list_stored_ids(ledger) == dead_letter_ids


def test_filters_apply_to_list_show_export_and_purge(deployment, ledger, dead_letter_ids):
    binary_body = b"\xff password=hunter2"
    binary_id = ledger.send(binary_body)["dead_letter"]
    admission_ids = dead_letter_ids[:2]
    assert list_ids_with_cli(deployment, "--workspace", "w", "--newer-than", "1h") == admission_ids
    assert list_ids_with_cli(deployment, "--older-than", "1h") == []

    details = deployment.run_cli("dlq", "show", binary_id).stdout
    assert "code: malformed" in details
    assert "hunter2" not in details

    export = deployment.run_cli("dlq", "export", "--code", "malformed")
    text_export, binary_export = parse_json_lines(export.stdout)
    assert text_export["text"] == "{oops"
    assert b64decode(binary_export["base64"]) == binary_body

    declined = deployment.run_cli("dlq", "purge", "--code", "malformed", input="n\n")
    assert "Delete 2 dead letters" in declined.stderr
    assert deployment.run_cli("dlq", "purge", "--yes").returncode == 2
    assert len(list_stored_ids(ledger)) == 4
    assert deployment.run_cli("dlq", "purge", "--code", "malformed", "--yes").returncode == 0
    assert list_stored_ids(ledger) == admission_ids
