"""A Git repository, and the directory inside it that holds settleq's state."""

import os
import re
import secrets
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pygit2

from settleq.git.command import GitCommand
from settleq.git.config import GitConfig
from settleq.git.formats import open_repository
from settleq.git.fsync import fsync_paths
from settleq.git.permissions import SharedPermissions
from settleq.protocol.errors import ArgumentError, SetupError
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import RepositoryId

_LOOKUP_ERRORS = (KeyError, ValueError, pygit2.GitError)
"""What pygit2 raises for an object that is missing, corrupt or of another type."""
_PROMISOR_KEY = re.compile(r"remote\.(.+)\.(?:promisor|partialclonefilter)")


class Repository:
    """The repository that contains `path`. Like a libgit2 handle, it is not thread-safe.

    The constructor raises `ArgumentError` unless `path` is in a repository of a supported format,
    and `SetupError` if the `git` program is missing or too old.
    """

    def __init__(self, path: str | Path) -> None:
        self.git = open_repository(path)
        self.path = Path(self.git.workdir or self.git.path).resolve()
        self.common_directory = _resolve_common_directory(Path(self.git.path))
        self.id_file = self.common_directory / "settleq" / "repository"
        self.command = GitCommand(
            self.path,
            environment={"GIT_DIR": self.git.path},
            config={"core.fsmonitor": "false", "core.hooksPath": os.devnull},
        )
        """The `git` program in this repository, with no hooks and no file system monitor."""
        self._config: GitConfig | None = None

    @cached_property
    def permissions(self) -> SharedPermissions:
        """What to apply to each file and directory that is created in `common_directory`."""
        return SharedPermissions(self.load_config().values.get("core.sharedrepository", "umask"))

    def load_config(self) -> GitConfig:
        """Return Git's configuration. It is the same object until one of its files changes."""
        if self._config is None or not self._config.is_current:
            self._config = GitConfig(self.command, Path(self.git.path), self.common_directory)
        return self._config

    def list_promisor_remotes(self) -> list[str]:
        """Return the remotes that have the objects which a partial clone lacks."""
        config = self.load_config()
        remotes = [
            match[1]
            for key in config.values
            if (match := _PROMISOR_KEY.fullmatch(key)) and config.is_enabled(key)
        ]
        remotes.append(config.values.get("extensions.partialclone", ""))
        return [remote for remote in dict.fromkeys(remotes) if remote]

    def get_default_workspace_id(self) -> str:
        """Derive a workspace id, which is also a valid branch name, from the directory name."""
        slug = re.sub("[^A-Za-z0-9_.-]+|[.]{2,}", "-", self.path.name.removesuffix(".git"))
        return slug.strip("._-")[:128].removesuffix(".lock") or "repository"

    def get_state_directory(self, workspace_id: str) -> Path:
        """Return the directory for the state of `workspace_id`, creating it if it is missing."""
        state_directory = self.common_directory / "settleq" / "workspaces" / workspace_id
        return self.permissions.create_directory(state_directory)

    def load_id(self) -> RepositoryId:
        """Return this repository's id, generating it on first use. `git clone` does not copy it."""
        if not self.id_file.exists():
            self._create_id_file()
        return RepositoryId(self.id_file.read_text("utf-8-sig", errors="replace").strip())

    def has_id(self, repository_id: RepositoryId) -> bool:
        """Return whether this repository's id is `repository_id`, without generating one."""
        return self.id_file.exists() and self.load_id() == repository_id

    def get_head_commit(self) -> pygit2.Commit:
        """Return the commit at HEAD. Raises `SetupError` if HEAD is unborn or dangling."""
        if self.git.head_is_unborn:
            raise SetupError(
                f"Repository {self.path} has no commit at HEAD. Create one, for example with"
                " `git commit --allow-empty`."
            )
        try:
            return self.git.head.peel(pygit2.Commit)
        except _LOOKUP_ERRORS:
            raise self.build_missing_object_error("the commit at HEAD") from None

    def get_accepted_commit(self, commit_id: str) -> pygit2.Commit:
        """Return the commit `commit_id`, which the ledger has accepted.

        Raises `SetupError` if the commit is missing, or its root tree is and cannot be fetched.
        """
        try:
            commit = self.git[commit_id].peel(pygit2.Commit)
            if commit.tree_id not in self.git and not self.list_promisor_remotes():
                raise KeyError(commit.tree_id)
        except _LOOKUP_ERRORS:
            raise self.build_missing_object_error(f"the accepted commit {commit_id}") from None
        return commit

    def resolve_commit(self, commit_name: str) -> pygit2.Commit:
        """Resolve `commit_name` as `git rev-parse` does. Raises `ArgumentError` if it cannot."""
        try:
            return self.git.revparse_single(commit_name).peel(pygit2.Commit)
        except _LOOKUP_ERRORS:
            raise ArgumentError(
                f"Repository {self.path} has no commit {quote_truncated(commit_name)}. Check the"
                " name, or fetch the commit.",
                parameter="commit",
            ) from None

    def build_missing_object_error(self, description: str) -> SetupError:
        """Build the error for missing objects, which the noun phrase `description` identifies."""
        return SetupError(
            f"Repository {self.path} lacks {description}. Fetch from a repository that has the"
            " missing objects, or serve that repository."
        )

    def _create_id_file(self) -> None:
        self.permissions.create_directory(self.id_file.parent)
        new_id = f"git-{secrets.token_hex(12)}"
        temporary_file = self.id_file.with_name(new_id)
        try:
            temporary_file.write_text(f"{new_id}\n")
            self.permissions.apply(temporary_file)
            fsync_paths([temporary_file])
            with suppress(FileExistsError):  # Another owner created the file concurrently.
                os.link(temporary_file, self.id_file)
        finally:
            temporary_file.unlink(missing_ok=True)
        fsync_paths([self.id_file.parent, self.common_directory])


def _resolve_common_directory(git_directory: Path) -> Path:
    """Return the directory of objects and refs, which all worktrees of a repository share."""
    commondir_file = git_directory / "commondir"
    if commondir_file.exists():
        return (git_directory / os.fsdecode(commondir_file.read_bytes().strip())).resolve()
    return git_directory.resolve()
