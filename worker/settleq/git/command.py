"""Running the `git` program. This module does not import pygit2, which is slow to load."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from settleq.protocol.errors import SetupError

MIN_VERSION = (2, 39)
_MAX_STDERR_LENGTH = 2000
_REPOSITORY_VARIABLE = re.compile(
    r"GIT_(DIR|COMMON_DIR|WORK_TREE|IMPLICIT_WORK_TREE|PREFIX|INDEX_FILE|NAMESPACE|ATTR_SOURCE"
    r"|OBJECT_DIRECTORY|ALTERNATE_OBJECT_DIRECTORIES|QUARANTINE_PATH|SHALLOW_FILE|GRAFT_FILE"
    r"|DEFAULT_HASH|DEFAULT_REF_FORMAT)"
)
"""The variables by which a hook's environment would redirect Git to another repository."""

type GitArgument = str | bytes | Path


class GitError(SetupError):
    """The `git` program failed. `stderr` is what it printed."""

    def __init__(self, subcommand: GitArgument, status: int, stderr: bytes) -> None:
        self.stderr = stderr.decode(errors="replace").strip()
        reason = self.stderr[-_MAX_STDERR_LENGTH:] or f"exit status {status}"
        super().__init__(f"`git {os.fsdecode(subcommand)}` failed: {reason}")


class GitCommand:
    """Runs Git in `directory`, with the extra `environment` variables and `config` values.

    The user's own configuration applies too. Each method raises `GitError` if Git fails, and
    `SetupError` if it is missing or too old.
    """

    def __init__(
        self,
        directory: Path,
        *,
        environment: Mapping[str, str] = frozendict(),
        config: Mapping[str, str] = frozendict(),
    ) -> None:
        self.directory = directory
        self._environment = environment
        self._config = config

    def derive(
        self,
        *,
        directory: Path | None = None,
        environment: Mapping[str, str] = frozendict(),
        config: Mapping[str, str] = frozendict(),
    ) -> GitCommand:
        """Return a copy with another `directory`, or more `environment` and `config` values."""
        return GitCommand(
            directory or self.directory,
            environment={**self._environment, **environment},
            config={**self._config, **config},
        )

    def run(
        self,
        *arguments: GitArgument,
        input: bytes = b"",
        ok_statuses: Container[int] = (0,),
        timeout: float | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        """Run Git with `arguments` and `input`. An exit status not in `ok_statuses` is an error.

        After `timeout` seconds, it kills Git and its children, and raises `TimeoutExpired`.
        """
        with self.start_process(*arguments, is_detached=timeout is not None) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode not in ok_statuses:
            raise GitError(arguments[0], process.returncode, stderr)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def read_text(self, *arguments: GitArgument, input: bytes = b"") -> str:
        """Do `run`, and return the output without its final newline."""
        output = self.run(*arguments, input=input).stdout
        return output.decode(errors="surrogateescape").removesuffix("\n")

    @contextmanager
    def open_process(
        self, *arguments: GitArgument, stdin: IO[bytes] | None = None
    ) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Run Git with `arguments`, and yield its input, by default a pipe, and its output.

        The end of the block closes the input and waits for Git. An exception kills it.
        """
        with (
            tempfile.TemporaryFile() as stderr,
            self.start_process(
                *arguments, stdin=stdin or subprocess.PIPE, stderr=stderr
            ) as process,
        ):
            writer = process.stdin or stdin
            assert writer is not None
            assert process.stdout is not None
            try:
                yield writer, process.stdout
                writer.close()
            except BrokenPipeError:
                if not _has_failed(process):
                    process.kill()
                    raise  # The pipe was not Git's.
            except BaseException:
                process.kill()
                raise
            finally:
                with suppress(BrokenPipeError):
                    writer.close()
            if status := process.wait():
                stderr.seek(0)
                raise GitError(arguments[0], status, stderr.read())

    def start_process(
        self,
        *arguments: GitArgument,
        stdin: int | IO[bytes] = subprocess.PIPE,
        stderr: int | IO[bytes] = subprocess.PIPE,
        is_detached: bool = False,
    ) -> subprocess.Popen[bytes]:
        """Start Git with `arguments`. If `is_detached`, it has no terminal, and gets no Ctrl-C."""
        validate_git_version()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not _REPOSITORY_VARIABLE.fullmatch(name)
        }
        options = [part for item in self._config.items() for part in ("-c", "=".join(item))]
        return subprocess.Popen(
            ["git", "-C", self.directory, *options, *arguments],
            env={**environment, "LANGUAGE": "C", "GIT_TERMINAL_PROMPT": "0", **self._environment},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=is_detached,
        )


def _has_failed(process: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=1)
    return bool(process.returncode)


@cache
def validate_git_version() -> None:
    """Raise `SetupError` unless the `git` on PATH is at least `MIN_VERSION`."""
    try:
        version = subprocess.run(["git", "version"], capture_output=True, check=False).stdout
    except OSError:
        version = b""
    numbers = tuple(map(int, re.findall(rb"\d+", version)[:3]))
    if numbers < MIN_VERSION:
        cause = f"is version {'.'.join(map(str, numbers))}" if numbers else "is not on PATH"
        required = ".".join(map(str, MIN_VERSION))
        raise SetupError(f"The program `git` {cause}. Install Git {required} or later.")
