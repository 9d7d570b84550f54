"""Opening a repository with libgit2, and the remedy for each format that it cannot read."""

import re
import shlex
from pathlib import Path

import pygit2

from settleq.git.command import GitCommand, GitError
from settleq.protocol.errors import ArgumentError

_UNSUPPORTED_EXTENSION = re.compile(r"unsupported extension name (\S+)")
_UNSUPPORTED_VERSION = re.compile(r"unsupported (repository version \d+)")


def open_repository(path: str | Path) -> pygit2.Repository:
    """Open the repository that contains `path`, if the `git` program trusts it too.

    Raises `ArgumentError` if it cannot be served, and `SetupError` if `git` is missing or too old.
    """
    # libgit2 knows fewer forms of `safe.directory` than Git, whose decision is checked below.
    pygit2.settings.owner_validation = False
    pygit2.settings.set_extensions(["partialclone"])
    try:
        directory = Path(path).resolve(strict=True)
        if git_directory := pygit2.discover_repository(directory):
            git = pygit2.Repository(git_directory)
            command = GitCommand(Path(git.workdir or git.path))
            command.derive(config={"safe.bareRepository": "all"}).run("rev-parse", "--git-dir")
            return git
        message = f"{path} is not in a Git repository. Run `git init` and create a commit."
    except GitError as error:
        message = _describe_refusal(path, error)
    except (pygit2.GitError, OSError, ValueError) as error:
        message = _describe_open_error(path, str(error))
    raise ArgumentError(message, parameter="repository")


def _describe_refusal(path: str | Path, error: GitError) -> str:
    if command := re.search(r"git config --global --add safe\.directory .*", error.stderr):
        return (
            f"Git does not trust {path}, because it belongs to another user. Run settleq as that"
            f" user, or run `{command[0]}`."
        )
    return f"Git cannot open {path}: {error.stderr}"


def _describe_open_error(path: str | Path, reason: str) -> str:
    quoted_path = shlex.quote(str(path))
    if "object format" in reason or "objectformat" in reason:
        return (
            f"{path} is a SHA-256 repository, but settleq requires SHA-1. Serve a converted copy,"
            " whose commits have new ids: `git init --bare --object-format=sha1 --initial-branch"
            f" $(git -C {quoted_path} branch --show-current) COPY && git -C {quoted_path}"
            " fast-export --all --signed-tags=strip --reencode=no | git -C COPY fast-import`."
        )
    extension = _UNSUPPORTED_EXTENSION.search(reason)
    if extension and extension[1] == "extensions.refstorage":
        return (
            f"{path} keeps its refs in a reftable, but settleq requires files. With Git 2.46 or"
            f" later, convert it with `git -C {quoted_path} refs migrate --ref-format=files`, or"
            f" serve a copy from `git clone --ref-format=files {quoted_path} COPY`."
        )
    if feature := extension or _UNSUPPORTED_VERSION.search(reason):
        return (
            f"{path} uses Git's `{feature[1]}`, which settleq does not support. Serve a copy"
            f" without it, from `git clone --no-local {quoted_path} COPY` with a Git that has it."
        )
    return f"Cannot open {path} as a Git repository: {reason}."
