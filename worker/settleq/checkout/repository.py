"""A checkout's Git repository: its lock, its state, its refs and its bases."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from settleq.checkout.state import Base, State, load_state, replace_file, save_state
from settleq.checkout.trees import TreeStore
from settleq.git.command import GitCommand, GitError
from settleq.git.packs import BOUNDED_MEMORY_CONFIG
from settleq.internal.file_lock import FileLock
from settleq.internal.retry import poll_until
from settleq.protocol.errors import SetupError, UnavailableError

STATE_DIRECTORY = ".git/settleq-checkout"
BASE_REF = "refs/settleq/base"
_BRANCH_NAME = "main"
_LOCK_POLL_INTERVAL_SECONDS = 0.02
_INDEX_LOCK_TIMEOUT_SECONDS = 5.0
_ENVIRONMENT = frozendict(
    {
        **{f"GIT_{role}_NAME": "settleq" for role in ("AUTHOR", "COMMITTER")},
        **{f"GIT_{role}_EMAIL": "checkout@settleq.invalid" for role in ("AUTHOR", "COMMITTER")},
        "GIT_DEFAULT_REF_FORMAT": "files",
        "GIT_LFS_SKIP_SMUDGE": "1",  # A checkout has no remote to download from.
        "GIT_LITERAL_PATHSPECS": "0",
    }
)
_CONFIG = frozendict(
    {
        **BOUNDED_MEMORY_CONFIG,
        "add.ignoreErrors": "false",
        "core.fsync": "loose-object,reference",
        "core.fsyncMethod": "batch",
        "core.hooksPath": os.devnull,
        "core.splitIndex": "false",
        "pack.compression": "1",
        "submodule.recurse": "false",
    }
)
_GC_CONFIG = frozendict(
    {
        "gc.autoDetach": "false",
        "pack.threads": "1",
        "pack.windowMemory": "64m",
        # Without these steps it locks no ref, so killing it leaves nothing that blocks a rerun.
        "gc.packRefs": "false",
        "gc.reflogExpire": "never",
        "gc.reflogExpireUnreachable": "never",
        "gc.writeCommitGraph": "false",
    }
)
_COMMANDS_BY_MARKER = frozendict(
    {
        "MERGE_HEAD": "merge",
        "CHERRY_PICK_HEAD": "cherry-pick",
        "REVERT_HEAD": "revert",
        "rebase-apply": "rebase",
        "rebase-merge": "rebase",
    }
)


class CheckoutBusyError(SetupError):
    """One of the user's Git commands is in progress in the checkout."""


class LocalHead(NamedTuple):
    """The commit at a checkout's HEAD."""

    commit: str
    tree: str


class CheckoutRepository:
    """The locked checkout at `root`. Get one from `lock_repository`."""

    state: State

    def __init__(self, root: Path, scratch_directory: Path) -> None:
        self.root = root
        self.git_directory = root / ".git"
        self.state_directory = root / STATE_DIRECTORY
        # Git must never discover a repository that contains `root`.
        paths = {"GIT_DIR": str(self.git_directory), "GIT_WORK_TREE": str(root)}
        self.git = GitCommand(root, environment=_ENVIRONMENT | paths, config=_CONFIG)
        self.trees = TreeStore(self.git, scratch_directory)
        self._bases_file = self.state_directory / "bases"
        self._held_locks_file = self.state_directory / "held-locks"

    def initialize(self) -> None:
        """Create the Git repository, or complete what an interrupted call has left."""
        for name in ("HEAD.lock", "config.lock", "index"):
            (self.git_directory / name).unlink(missing_ok=True)
        # With GIT_WORK_TREE, Git could record an absolute path, and the checkout could not move.
        GitCommand(self.root, environment=_ENVIRONMENT).run(
            "init", "--template=", "--object-format=sha1", f"--initial-branch={_BRANCH_NAME}"
        )
        self.git.run("config", "include.path", f"{self.state_directory.name}/config")

    def save_state(self) -> None:
        save_state(self.state_directory / "state", self.state)

    def validate_idle(self) -> None:
        """Raise `CheckoutBusyError` if a Git command that moves HEAD is unfinished."""
        for marker, command in _COMMANDS_BY_MARKER.items():
            if (self.git_directory / marker).exists():
                raise CheckoutBusyError(
                    f"A `git {command}` is in progress in {self.root}. Finish it, or run"
                    f" `git {command} --abort`."
                )

    def read_head(self) -> LocalHead:
        try:
            return LocalHead(*self.git.read_text("rev-parse", "HEAD", "HEAD^{tree}").split())
        except GitError:
            raise SetupError(
                f"HEAD of {self.root} has no commit. Run `git reset --soft {BASE_REF}`."
            ) from None

    def find_base(self, local_head: LocalHead) -> Base:
        """Return the newest base among the ancestors of `local_head`, or else the latest base.

        So a branch that was left behind is not mistaken for a revert of the later revisions.
        """
        latest_base = self.state.base
        assert latest_base is not None
        if local_head.commit == latest_base.commit:
            return latest_base
        ancestors = set(self.git.read_text("rev-list", local_head.commit, "--").split())
        bases = [base for base in self._iter_bases() if base.commit in ancestors]
        return max(reversed(bases), key=lambda base: base.head.revision, default=latest_base)

    def record_base(self, base: Base, old_commit: str | None, new_commit: str) -> None:
        """Adopt `base`, move HEAD from `old_commit` to `new_commit`, and clear `pending`."""
        with self._bases_file.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(base))
        self.update_refs({BASE_REF: base.commit, "HEAD": f"{new_commit} {old_commit or ''}"})
        self.state.base, self.state.pending = base, None
        self.save_state()

    def update_refs(self, values: Mapping[str, str]) -> None:
        """Set each ref to its value: a commit, and optionally a space and the expected one."""
        ref_names = list(values)
        if "HEAD" in values:
            ref_names += (self.git_directory / "HEAD").read_text().split()[1:]
        commands = "".join(f"update {name} {value.strip()}\n" for name, value in values.items())
        with self._track_locks(ref_names):
            self.git.run(
                "update-ref", "--create-reflog", "-m", "settleq", "--stdin", input=commands.encode()
            )

    def mark_if_shallow(self, commit: str) -> None:
        """Tell Git that the history of `commit` ends there, unless its ancestors are complete."""
        arguments = ("rev-list", "--objects", "--quiet", f"{commit}^@", "--not", "--all", "--")
        if self.git.run(*arguments, ok_statuses=(0, 128)).returncode:
            shallow_file = self.git_directory / "shallow"
            commits = shallow_file.read_text() if shallow_file.exists() else ""
            replace_file(shallow_file, f"{commits}{commit}\n".encode())

    def collect_garbage(self) -> None:
        """Pack the loose objects if there are many, as Git does after a commit or a fetch."""
        with suppress(GitError):
            self.git.derive(config=_GC_CONFIG).run("gc", "--auto", "--quiet")

    def remove_stale_locks(self) -> None:
        """Remove the locks that Git held for a run of settleq that was killed."""
        with suppress(FileNotFoundError):
            for ref_name in self._held_locks_file.read_text().split():
                (self.git_directory / f"{ref_name}.lock").unlink(missing_ok=True)
            self._held_locks_file.unlink()
        with suppress(FileNotFoundError):
            if (lock_file := self.git_directory / "index.lock").samefile(self._lock_token):
                lock_file.unlink()

    @contextmanager
    def lock_index(self) -> Iterator[None]:
        """Hold Git's lock of the index, with a link by which a rerun recognizes it as stale."""
        lock_file = self.git_directory / "index.lock"

        def try_lock() -> bool:
            with suppress(FileExistsError):
                lock_file.hardlink_to(self._lock_token)
                return True
            return False

        self._lock_token.touch()
        if not poll_until(
            try_lock, interval=_LOCK_POLL_INTERVAL_SECONDS, timeout=_INDEX_LOCK_TIMEOUT_SECONDS
        ):
            raise CheckoutBusyError(
                f"Another Git process holds {lock_file}. If none is running, delete that file. Then"
                " run this command again."
            )
        try:
            yield
        finally:
            lock_file.unlink(missing_ok=True)

    @property
    def _lock_token(self) -> Path:
        return self.state_directory / "index-lock-token"

    @contextmanager
    def _track_locks(self, ref_names: list[str]) -> Iterator[None]:
        self._held_locks_file.write_text("\n".join(ref_names))
        try:
            yield
        except GitError:  # The locks, if any, are another process's.
            self._held_locks_file.unlink()
            raise
        self._held_locks_file.unlink()

    def _iter_bases(self) -> Iterator[Base]:
        for line in self._bases_file.read_bytes().splitlines():
            with suppress(msgspec.DecodeError):  # A crash can leave part of a line.
                yield msgspec.json.decode(line, type=Base)


def format_checkout_command(workspace_id: str, root: Path) -> str:
    """Return the shell command that updates the checkout at `root`, for a message."""
    return shlex.join(["settleq", "checkout", workspace_id, str(root)])


def read_state(root: Path) -> State | None:
    """Return the state of the checkout at `root`, or None if it has none."""
    return load_state(root / STATE_DIRECTORY / "state") if (root / ".git").is_dir() else None


@contextmanager
def lock_repository(root: Path, timeout: float) -> Iterator[CheckoutRepository]:
    """Lock the checkout at the absolute path `root`, creating its directories if they are missing.

    Raises `UnavailableError` if another process holds the lock for `timeout` seconds.
    """
    scratch_root = root / STATE_DIRECTORY / "scratch"
    scratch_root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as resources:
        lock = resources.enter_context(FileLock(root / STATE_DIRECTORY / "lock", 0o666))
        if not poll_until(lock.try_acquire, interval=_LOCK_POLL_INTERVAL_SECONDS, timeout=timeout):
            raise UnavailableError(
                f"Another checkout or submit has been using {root} for `timeout` ({timeout:g} s)."
                " Try again when it has finished."
            )
        # A killed run's Git process may still be writing, so each run has a directory of its own.
        for directory in scratch_root.iterdir():
            shutil.rmtree(directory, ignore_errors=True)
        scratch = tempfile.TemporaryDirectory(dir=scratch_root, ignore_cleanup_errors=True)
        repository = CheckoutRepository(root, Path(resources.enter_context(scratch)))
        repository.remove_stale_locks()
        yield repository
