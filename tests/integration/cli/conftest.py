import sys

import pytest

from settleq.cli.main import main


@pytest.fixture
def run_in_process(monkeypatch, capsys):
    """A function that runs a command line in this process, and returns its `out` and `err`."""

    def run_command_line(command_line, expected_status=0):
        monkeypatch.setattr(sys, "argv", ["settleq", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == expected_status, output
        return output

    return run_command_line


@pytest.fixture
def running_deployment(deployment, monkeypatch):
    """A deployment with a worker, whose settings are in this process's environment."""
    for variable, value in deployment.environment.items():
        monkeypatch.setenv(variable, value)
    deployment.start_worker()
    return deployment
