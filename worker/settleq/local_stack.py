"""The local stack: a private Redis, a SQLite ledger, an owner key and workers, in one directory."""

import ctypes
import json
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from settleq.broker.connection import connect_redis, suppress_redis_errors
from settleq.broker.registry import fetch_worker_names
from settleq.broker.status import fetch_owner_presences
from settleq.internal.file_lock import FileLock
from settleq.internal.retry import poll_until
from settleq.ledger import schema
from settleq.ledger.backends.factory import connect_database
from settleq.protocol.errors import SetupError, UnavailableError
from settleq.settings import Home, Settings

log = logging.getLogger(__name__)

SETTLEQ_COMMAND = (sys.executable, "-P", "-m", "settleq")

_START_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 20
_POLL_INTERVAL_SECONDS = 0.02
_PRIVATE_UMASK = 0o077
_INHERITED_UMASK = -1
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


class StartupStoppedError(UnavailableError):
    """The stack was told to stop while it was starting."""


class ManagedProcess:
    """A child process of `stack` that runs `argv`, with its output appended to `name`.log."""

    def __init__(self, name: str, argv: list[str], stack: LocalStack, umask: int) -> None:
        self.name = name
        self.log_path = stack.home.path / f"{name}.log"
        self._argv = argv
        self._stack = stack
        self._umask = umask
        self._log_offset = self.log_path.stat().st_size if self.log_path.exists() else 0
        self.start()

    def start(self) -> None:
        """Start the process, or restart it after an exit."""
        with open(self.log_path, "ab", opener=_open_private_file) as log_file:
            self.process = subprocess.Popen(
                self._argv,
                cwd=self._stack.home.path,
                env=os.environ | self._stack.environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                # The child inherits the lock, so no second stack can start until it has exited.
                pass_fds=[self._stack.home_lock.descriptor],
                # Ctrl-C reaches only the parent, which stops the children in order.
                start_new_session=True,
                umask=self._umask,
                preexec_fn=_set_parent_death_signal,
            )

    def stop(self) -> None:
        """Send SIGTERM and wait for the exit. Send SIGKILL if that times out."""
        self.process.terminate()
        try:
            self.process.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def read_new_log_lines(self) -> list[str]:
        """Return the lines that the process has logged since the previous call."""
        with self.log_path.open("rb") as log_file:
            log_file.seek(self._log_offset)
            data = log_file.read()
        self._log_offset += len(data)
        return data.decode(errors="replace").splitlines()

    def build_exit_error(self) -> SetupError:
        """Return an error that reports the exit, with the last line of the log as its cause."""
        last_line = self.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        cause = last_line.removeprefix("settleq: ")
        return SetupError(f"{self.name} exited: {cause} (its log is {self.log_path})")


class LocalStack:
    """A context manager that runs Redis and `worker_count` worker processes for `queue` in `home`.

    Entering it raises `SetupError` if `home` is locked or unusable, if no Redis server is
    installed, or if a process exits, and `UnavailableError` if start-up times out.

    `stop` ends any wait for a process with `StartupStoppedError`. `on_warning` receives each
    warning that a process logs, during such a wait and on `report_new_warnings`.
    """

    def __init__(
        self,
        home: str | Path | None = None,
        *,
        queue: str | None = None,
        worker_count: int = 1,
        stop: threading.Event | None = None,
        on_warning: Callable[[str], object] = log.warning,
    ) -> None:
        self.home = Home(home)
        self.settings = Settings(self.home.redis_url, self.home.database_url, queue, self.home.path)
        self.environment = {
            "SETTLEQ_HOME": str(self.home.path),
            "SETTLEQ_REDIS_URL": self.settings.redis_url,
            "SETTLEQ_DATABASE_URL": self.settings.database_url,
            "SETTLEQ_QUEUE": self.settings.queue,
        }
        """The environment variables that point another process at this stack."""
        self.processes: list[ManagedProcess] = []
        self._worker_count = worker_count
        self._stop = stop or threading.Event()
        self._on_warning = on_warning
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as self._exit_stack:
            self._prepare_home()
            with closing(connect_database(self.settings.database_url)) as database:
                schema.migrate_schema(database)
            with connect_redis(self.settings.redis_url) as redis:
                self._start_process("redis", _build_redis_argv(self.home.socket_path))
                self.wait_until(redis.ping)
                workers = [
                    self._start_process(f"worker-{index + 1}", [*SETTLEQ_COMMAND, "worker"])
                    for index in range(self._worker_count)
                ]
                worker_pids = {worker.process.pid for worker in workers}
                self.wait_until(lambda: worker_pids.issubset(fetch_worker_names(redis)))
            self._exit_stack = self._exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def serve(
        self, repository: str | Path, workspace: str, *, timeout: float = _START_TIMEOUT_SECONDS
    ) -> ManagedProcess:
        """Start an owner that serves `repository` as `workspace`, and wait until it is ready.

        While another owner serves it, the new one stands by and is not ready. Raises the errors of
        `wait_until`.
        """
        repository = Path(repository).resolve()
        argv = [*SETTLEQ_COMMAND, "owner", str(repository), f"--workspace={workspace}"]
        # The owner writes into the user's repository, so it keeps the user's umask.
        owner = self._start_process(f"owner-{workspace}", argv, _INHERITED_UMASK)
        queue = self.settings.queue
        with connect_redis(self.settings.redis_url) as redis:
            self.wait_until(
                lambda: fetch_owner_presences(redis, queue, [workspace]) != [None], timeout
            )
        return owner

    def restart_exited_processes(self) -> None:
        """Restart each process that has exited, unless its exit status is that of a `SetupError`.

        An owner with that status is logged and removed, so that the other workspaces continue.
        For any other process, raise `SetupError`.
        """
        for child in list(self.processes):
            exit_status = child.process.poll()
            if exit_status == SetupError.exit_status:
                if not child.name.startswith("owner"):
                    raise child.build_exit_error()
                log.error("%s", child.build_exit_error())
                self.processes.remove(child)
            elif exit_status is not None:
                log.warning("%s exited with status %d. Restarting it.", child.name, exit_status)
                child.start()

    def report_new_warnings(self) -> None:
        """Pass the warnings and errors logged since the previous call to `on_warning`."""
        for child in self.processes:
            for line in child.read_new_log_lines():
                with suppress(ValueError, KeyError, TypeError):  # Redis does not log JSON.
                    if (entry := json.loads(line))["level"] != "info":
                        self._on_warning(f"{child.name}: {entry['message']}")

    def wait_until(
        self, condition: Callable[[], object], timeout: float = _START_TIMEOUT_SECONDS
    ) -> None:
        """Poll `condition` until it is true. An error from Redis counts as false.

        Raises `SetupError` if a process exits first, `StartupStoppedError` if `stop` is set, and
        `UnavailableError` after `timeout` seconds.
        """

        def check_condition() -> bool:
            if self._stop.is_set():
                raise StartupStoppedError("The stack was stopped during its start-up.")
            with suppress_redis_errors():
                if condition():
                    return True
            for child in self.processes:
                if child.process.poll() is not None:
                    raise child.build_exit_error()
            self.report_new_warnings()
            return False

        if not poll_until(check_condition, interval=_POLL_INTERVAL_SECONDS, timeout=timeout):
            raise UnavailableError(
                f"The stack did not start within {timeout} s. See the logs in {self.home.path}."
            )

    def _start_process(
        self, name: str, argv: list[str], umask: int = _PRIVATE_UMASK
    ) -> ManagedProcess:
        child = ManagedProcess(name, argv, self, umask)
        self.processes.append(child)
        self._exit_stack.callback(child.stop)
        return child

    def _prepare_home(self) -> None:
        """Create the home directory, lock it, and generate an owner key if it has none."""
        home = self.home
        try:
            home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(home.path.iterdir()):
                home.path.chmod(0o700)
            self.home_lock = self._exit_stack.enter_context(FileLock(home.lock_path))
            if not self.home_lock.try_acquire():
                raise SetupError(
                    f"A stack is already running in {home.path}. Use that stack, or set"
                    " SETTLEQ_HOME to another directory."
                )
            if not home.owner_keys_path.exists() or not home.owner_keys_path.stat().st_size:
                _generate_owner_key(home.owner_keys_path)
        except OSError as error:
            raise SetupError(
                f"Cannot use {home.path}: {error.strerror}. Set SETTLEQ_HOME to a directory that"
                " you own."
            ) from None


def _build_redis_argv(socket_path: Path) -> list[str]:
    executable = shutil.which("redis-server") or shutil.which("valkey-server")
    if executable is None:
        raise SetupError(
            "Neither redis-server nor valkey-server is on PATH. Install one, or run"
            " `compose/local up` in a clone, which downloads it."
        )
    return [
        str(Path(executable).absolute()),
        *("--port", "0"),
        *("--unixsocket", str(socket_path)),
        *("--unixsocketperm", "600"),
        *("--appendonly", "yes"),
        *("--save", ""),
        *("--maxmemory-policy", "noeviction"),
    ]


def _generate_owner_key(path: Path) -> None:
    with open(path, "w", opener=_open_private_file) as key_file:
        key_file.write(f"local:{secrets.token_hex(32)}\n")
        key_file.flush()
        os.fsync(key_file.fileno())


def _open_private_file(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _set_parent_death_signal() -> None:
    """Have Linux send SIGTERM to the calling process when its parent exits."""
    if _libc is not None:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
