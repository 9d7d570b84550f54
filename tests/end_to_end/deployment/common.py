"""Helpers for the tests of compose/ and docs/deploying.md."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.git import GIT_ENVIRONMENT
from tests.support.processes import PROJECT_ROOT

SEARCH_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
"""A value for PATH that finds this environment's `settleq` first."""


def find_free_ports(port_count):
    """Return `port_count` free loopback ports. They are bound together, so they are distinct."""
    with ExitStack() as exit_stack:
        listeners = [
            exit_stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for _ in range(port_count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def run_documented_block(heading, index, cwd=None, **variables):
    """Run the shell block at `index` under `heading` in docs/deploying.md, and return its output.

    `variables` are added to the environment of the shell.
    """
    document = (PROJECT_ROOT / "docs/deploying.md").read_text()
    section = document.split(f"# {heading}\n")[1].split("\n##")[0]
    script = re.findall(r"^```sh\n(.*?)^```", section, re.M | re.S)[index]
    environment = os.environ | GIT_ENVIRONMENT | {"PATH": SEARCH_PATH}
    environment |= {name: str(value) for name, value in variables.items()}
    completed = subprocess.run(
        ["sh", "-euc", script], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout
