import json
import os
import pty
import socket
from pathlib import Path

import pytest

from tests.support.commands import build_admit, build_open
from tests.support.deployment import parse_json_lines
from tests.support.processes import ForkedProcess, run_python

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


def test_send_reports_malformed_line_and_applies_the_rest_in_order(deployment, ledger):
    deployment.start_worker("--processes", "2")
    operation_ids = [f"op{index}" for index in range(20)]
    admissions = [json.dumps(build_admit(operation_id)) for operation_id in operation_ids]
    text = "\n".join([json.dumps(build_open()), "", "{oops", *admissions])
    result = deployment.run_cli("send", "-", input=text)

    assert result.returncode == 1
    assert "line 3: malformed" in result.stderr
    statuses = [reply["status"] for reply in parse_json_lines(result.stdout)]
    assert statuses == ["opened", "rejected", "admitted", *["waiting"] * 19]
    requests = [entry for entry in ledger.list_log_entries() if entry["type"] == "requested"]
    assert [request["operation"] for request in requests] == operation_ids


@sqlite_only
def test_send_draws_progress_only_on_stderr_when_it_is_a_terminal(deployment, tmp_path):
    deployment.start_worker()
    source = tmp_path / "open.json"
    source.write_text(json.dumps(build_open(), indent=2))
    controller_fd, terminal_fd = pty.openpty()
    with os.fdopen(controller_fd, "rb", buffering=0) as controller, os.fdopen(terminal_fd, "rb"):
        process = ForkedProcess(
            run_python,
            ["-m", "settleq", "send", str(source)],
            os.environ | deployment.environment | {"TERM": "xterm"},
            tmp_path / "stdout",
            stderr=Path(os.ttyname(terminal_fd)),
        )
        assert process.wait(60) == 0
        assert b"Sending" in controller.read(65536)
    assert json.loads(process.log.read_text())["status"] == "opened"


@sqlite_only
@pytest.mark.parametrize(
    ("arguments", "exit_status", "message"),
    [
        (["missing.json"], 2, "Cannot read missing.json"),
        (["-", "--timeout", "0.2"], 3, "No worker is serving"),
        (["-", "--redis-url", "unix://{missing}"], 3, "Redis is unavailable"),
        (["-", "--redis-url", "{address}"], 2, "not a Redis URL"),
        (["-", "--redis-url", "unix://{missing}?ssl_ca_cert=x"], 2, "unknown option"),
        (["-", "--redis-url", "rediss://{address}?ssl_ca_certs={missing}"], 2, "no file {missing}"),
    ],
    ids=["no-file", "no-worker", "no-redis", "no-scheme", "unknown-option", "no-ca-file"],
)
def test_send_reports_cause_when_it_cannot_send(
    deployment, tmp_path, arguments, exit_status, message
):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        values = {"missing": tmp_path / "none", "address": f"127.0.0.1:{listener.getsockname()[1]}"}
        arguments = [argument.format(**values) for argument in arguments]
        result = deployment.run_cli("send", *arguments, input=json.dumps(build_open()))
    assert result.returncode == exit_status
    assert message.format(**values) in result.stderr
