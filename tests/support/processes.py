"""The one launcher of test processes.

Importing settleq and its libraries takes longer than most tests, so processes are forked from a
fork server that has imported them. pytest's own process is never forked, because its threads and
SQLite connections must not cross a fork.
"""

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import wait_until

PROJECT_ROOT = Path(__file__).parents[2]
_TIMEOUT_SECONDS = 60

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["__main__", "tests.support.preload"])


class LoggedProcess:
    """Assertions on a process whose standard output and error go to the file `log`."""

    def count_log_matches(self, text):
        return self.log.read_text().count(text)

    def wait_for_log(self, text, match_count=1):
        wait_until(
            lambda: self.count_log_matches(text) >= match_count or self.poll() is not None,
            _TIMEOUT_SECONDS,
        )
        assert self.count_log_matches(text) >= match_count, self._describe()
        return self

    def wait_until_stopped(self):
        """Wait until the process has received SIGSTOP."""
        wait_until(lambda: self.poll() is not None or self._read_state() == "T", _TIMEOUT_SECONDS)
        assert self.poll() is None, self._describe()
        return self

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def wait_for_exit(self):
        """Wait for an exit with any status, but without a traceback."""
        self.wait(_TIMEOUT_SECONDS)
        assert not self.count_log_matches("Traceback"), self._describe()
        return self

    def _read_state(self):
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0]

    def _describe(self):
        return f"{self.log.read_text()}Exit status: {self.poll()}."


class ForkedProcess(LoggedProcess):
    """`function(*arguments)` in a child of the fork server, with the interface of `Popen`.

    `function` must be importable. `environment` replaces the child's whole environment.
    """

    def __init__(
        self, function, arguments, environment, log, *, stdin=os.devnull, stderr=None, cwd=None
    ):
        self.log = log
        streams = stdin, log, stderr or log
        for path in streams[1:]:
            path.write_bytes(b"")
        self._process = _context.Process(
            target=_run_child, args=(function, arguments, environment, streams, cwd)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(str(self.log), timeout)
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class FreshProcess(LoggedProcess, subprocess.Popen):
    """A new interpreter, for what a fork would hide: start-up settings, imports and memory use."""

    def __init__(self, arguments, environment, log):
        self.log = log
        with log.open("wb") as output:
            super().__init__(
                [sys.executable, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )


def run_python(option, target, *arguments):
    """Do in this process what `python -m MODULE ...` or `python -c SOURCE ...` does."""
    sys.argv = [target if option == "-m" else option, *arguments]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


def run_with_logging(function, arguments, options):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    function(*arguments, **options)


def _run_child(function, arguments, environment, streams, working_directory):
    os.environ.clear()
    os.environ.update(environment)
    if working_directory:
        os.chdir(working_directory)
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if descriptor else os.O_RDONLY), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable()
    function(*arguments)
