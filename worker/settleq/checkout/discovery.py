"""Finding the checkout that contains a directory, and validating the root of a new one."""

import os
import shlex
from pathlib import Path

from settleq.checkout.manifest import read_manifest
from settleq.checkout.repository import STATE_DIRECTORY, format_checkout_command, read_state
from settleq.git.command import GitCommand
from settleq.protocol.errors import SetupError


def find_checkout(directory: Path) -> tuple[Path, str]:
    """Return the root and the workspace id of the checkout that contains `directory`."""
    if not directory.exists():
        raise SetupError(f"{directory} does not exist. Pass a directory of a checkout.")
    if not directory.is_dir():
        command = shlex.join(["settleq", "submit", str(directory.parent), directory.name])
        raise SetupError(f"{directory} is not a directory. To submit that file, run `{command}`.")
    if checkout := _find_enclosing_checkout(directory.resolve()):
        return checkout
    raise build_not_checkout_error(directory)


def validate_root(root: Path, workspace_id: str) -> None:
    """Raise `SetupError` unless `root` is a checkout of `workspace_id`, or can become one."""
    if not root.exists():
        return
    record = read_state(root) or read_manifest(root)
    if record and record.workspace != workspace_id:
        raise SetupError(
            f"{root} is a checkout of workspace {record.workspace}. Use another directory."
        )
    git_directory = root / ".git"
    # A run that was killed may have left either directory, with nothing in it.
    is_started = (root / STATE_DIRECTORY).is_dir()
    if (
        git_directory.exists()
        and not is_started
        and (git_directory.is_file() or any(git_directory.iterdir()))
    ):
        remedy = (
            "To upgrade this checkout, move its .git away" if record else "Use another directory"
        )
        raise SetupError(f"{root} has a Git repository that settleq did not create. {remedy}.")
    if not record and any(path != git_directory for path in root.iterdir()):
        _validate_existing_files(root)


def build_not_checkout_error(directory: Path) -> SetupError:
    return SetupError(f"{directory} is not a checkout. Run `settleq checkout` first.")


def _find_enclosing_checkout(directory: Path) -> tuple[Path, str] | None:
    for root in (directory, *directory.parents):
        if record := read_state(root) or read_manifest(root):
            return root, record.workspace
        if (root / ".git").exists():
            break
    return None


def _validate_existing_files(root: Path) -> None:
    """Raise `SetupError` if the files in `root` must not become the local changes of a checkout."""
    if checkout := _find_enclosing_checkout(root):
        enclosing_root, workspace_id = checkout
        raise SetupError(
            f"{root} is a subdirectory of a checkout. To update that checkout, run"
            f" `{format_checkout_command(workspace_id, enclosing_root)}`."
        )
    # `Path.home` raises for a user id without a passwd entry, which is common in containers.
    home_directory = Path(os.path.expanduser("~"))  # noqa: PTH111
    if home_directory.is_absolute() and home_directory.resolve().is_relative_to(root):
        raise SetupError(
            f"{root} is or contains the home directory, whose files `settleq submit` would send."
            " Use another directory."
        )
    git = GitCommand(root)
    output = git.run("rev-parse", "--is-inside-git-dir", ok_statuses=(0, 128)).stdout
    if output == b"true\n" or git.run("ls-files", ok_statuses=(0, 128)).stdout:
        raise SetupError(
            f"{root} has files that belong to another Git repository. Use another directory."
        )
