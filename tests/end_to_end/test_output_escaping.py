"""Control characters from a producer are escaped in all output that an operator reads."""

import json
from hashlib import sha256

import pytest

from tests.support.commands import (
    build_admit,
    build_command,
    build_open,
    build_pause,
    build_settle,
    build_transition,
    build_unpause,
    compute_proof,
)
from tests.support.deployment import parse_json_lines
from tests.support.rq_jobs import enqueue_commands, wait_for_reply

BIDI_CONTROLS = "\u061c\u200e\u200f\u202a\u202e\u2066\u2069"
UNSAFE_LINE = f"marker\x1b[2J\x1b]0;title\x07\x9b31m\x00\x08\x7f{BIDI_CONTROLS}[bold]%s"
UNSAFE_TEXT = f"{UNSAFE_LINE}\nFORGED\rFORGED\x85FORGED\u2028FORGED"
UNSAFE_PATH = f"marker{BIDI_CONTROLS}\u2028FORGED"


def build_unsafe_recovery(operation_id, admitted):
    kind, dispatch = "operation_failed_no_effect", admitted["dispatch"]
    reason_digest = sha256(UNSAFE_TEXT.encode()).hexdigest()
    signed_lines = "recovery", UNSAFE_LINE, reason_digest, kind, "w", operation_id, dispatch
    return build_settle(operation_id, admitted, kind=kind, result={UNSAFE_TEXT: UNSAFE_TEXT}) | {
        "recovery": {"actor": UNSAFE_LINE, "reason": UNSAFE_TEXT},
        "proof": compute_proof(*signed_lines),
    }


def assert_is_escaped(output):
    for line in output.split("\n"):
        assert line.isprintable(), ascii(line)
        assert not line.startswith("FORGED"), ascii(line)


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_logs_and_listings_escape_control_characters(deployment):
    def send_commands(*commands):
        job_ids = enqueue_commands(deployment.redis, *commands)
        return [wait_for_reply(deployment.redis, job_id) for job_id in job_ids]

    worker = deployment.start_worker()
    metadata = {"actor": UNSAFE_LINE, "message": UNSAFE_TEXT}
    write_args = {"path": UNSAFE_PATH, "content": UNSAFE_TEXT}
    edit_args = {"path": UNSAFE_PATH, "old_string": UNSAFE_TEXT, "new_string": UNSAFE_TEXT}
    _, admitted = send_commands(build_open(), build_admit("a", args=write_args, **metadata))
    replies = send_commands(
        build_unsafe_recovery("a", admitted),
        build_admit("b", tool="Edit", args=edit_args, **metadata),
        build_command("store", "w", id="s", tool="Patch", args={"files": [write_args]}, **metadata),
        build_pause("p", actor=UNSAFE_LINE),
    )
    assert [reply["status"] for reply in replies] == ["settled", "admitted", "stored", "waiting"]

    rejections = send_commands(
        UNSAFE_TEXT,
        json.dumps(build_admit("a", message=UNSAFE_TEXT), ensure_ascii=False, indent=1),
        f"{{{json.dumps(UNSAFE_TEXT)}:1,{json.dumps(UNSAFE_TEXT)}:2}}",
        build_admit("c", **{UNSAFE_TEXT: UNSAFE_TEXT}),
        build_admit("c", args=write_args | {UNSAFE_TEXT: 1}),
        build_admit("c", args={"path": UNSAFE_TEXT, "content": ""}),
        build_admit("c", actor=UNSAFE_TEXT),
        build_admit(UNSAFE_TEXT, UNSAFE_TEXT),
        build_transition(UNSAFE_TEXT, "id"),
        build_unpause("b", token=UNSAFE_TEXT),
        build_open("v") | {"proof": UNSAFE_TEXT},
    )
    for rejection in rejections:
        assert rejection["message"].isprintable()
    worker_log = worker.log.read_bytes().decode()
    assert worker_log.count("Dead letter") == len(rejections)
    assert_is_escaped(worker_log)

    for arguments in (["log", "w"], ["inspect", "w", "a"], ["dlq", "list"]):
        text_result = deployment.run_cli(*arguments)
        json_result = deployment.run_cli(*arguments, "--json")
        for result in (text_result, json_result):
            assert result.returncode == 0
            assert "marker" in result.stdout
            assert_is_escaped(result.stdout + result.stderr)
        assert parse_json_lines(json_result.stdout)
