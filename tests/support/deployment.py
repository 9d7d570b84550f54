"""Running settleq's programs as real processes."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from settleq import Client
from tests.support.commands import KEYS
from tests.support.processes import (
    PROJECT_ROOT,
    ForkedProcess,
    FreshProcess,
    run_python,
    run_with_logging,
)
from tests.support.waiting import wait_until


class Deployment:
    """A Redis server, a migrated database, and the processes that a test starts on them.

    With `fresh_processes`, `spawn` starts a new interpreter in place of a fork.
    """

    def __init__(self, redis_server, ledger, directory, *, fresh_processes=False):
        self.redis_server = redis_server
        self.redis = redis_server.client
        self.ledger = ledger
        self.directory = directory
        self.processes = []
        self.environment = {
            "SETTLEQ_HOME": str(directory / "home"),
            "SETTLEQ_REDIS_URL": redis_server.url,
            "SETTLEQ_DATABASE_URL": ledger.url,
            "SETTLEQ_OWNER_KEYS": KEYS,
        }
        self._fresh_processes = fresh_processes

    def create_client(self, **options):
        return Client(self.redis_server.url, keys=KEYS, **options)

    def run_cli(self, *arguments, input="", env=None):
        return run_cli(*arguments, input=input, env=self.environment | (env or {}))

    def spawn(self, *arguments, env=None, fresh=False):
        """Start Python with `arguments`, which begin with `-m` or `-c`.

        Pass `fresh` if `env` holds a variable that Python or a library reads at start-up.
        """
        arguments = list(map(str, arguments))
        environment = os.environ | self.environment | (env or {})
        if fresh or self._fresh_processes:
            environment = {"PYTHONPATH": str(PROJECT_ROOT)} | environment
            return self._add_process(FreshProcess, arguments, environment)
        return self._add_process(ForkedProcess, run_python, arguments, environment)

    def spawn_function(self, function, *arguments, **options):
        """Call the importable `function` in a new process that logs at the INFO level."""
        call, environment = (function, arguments, options), os.environ | self.environment
        return self._add_process(ForkedProcess, run_with_logging, call, environment)

    def start_worker(self, *arguments, env=None):
        """Start `settleq worker`, and wait until it listens or has finished a burst."""
        process = self.spawn("-m", "settleq", "worker", *arguments, env=env)
        wait_until(lambda: process.count_log_matches("Listening on") or process.poll() is not None)
        assert process.poll() in (None, 0), process.log.read_text()
        return process

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def _add_process(self, process_class, *arguments):
        log = self.directory / f"process-{len(self.processes)}.log"
        self.processes.append(process_class(*arguments, log))
        return self.processes[-1]


def run_cli(*arguments, input="", env=None, cwd=None):
    """Run the command line until it exits, and assert that it printed no traceback."""
    argv = ["-m", "settleq", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as directory:
        stdin, stdout, stderr = (Path(directory, name) for name in ("stdin", "stdout", "stderr"))
        stdin.write_text(input)
        environment = os.environ | (env or {})
        process = ForkedProcess(
            run_python, argv, environment, stdout, stdin=stdin, stderr=stderr, cwd=cwd
        )
        try:
            status = process.wait(150)
        finally:
            process.kill()
        completed = subprocess.CompletedProcess(
            argv, status, stdout.read_text(), stderr.read_text()
        )
    assert "Traceback" not in completed.stderr, completed.stderr
    return completed


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
