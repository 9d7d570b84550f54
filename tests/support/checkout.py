"""Checkouts of a served repository, and random changes to their files."""

import os
import shutil

from settleq import Workspace
from settleq.checkout.service import submit_changes, update_checkout
from settleq.checkout.submit import SubmitOptions
from tests.support.git import make_repository, run_git
from tests.support.owner import run_owner_service

LINES = "".join(f"line {number}\n" for number in range(1, 21))
_NAMES = ("a", "b.py", "c.txt", "d.bat", "e.bin", "src", "lib", "build", "é x", ".env")


class CheckoutHarness:
    """Serves new repositories on `deployment`, which has a worker, as `client`'s workspaces."""

    def __init__(self, deployment, client, directory):
        self.deployment = deployment
        self.client = client
        self.directory = directory

    def serve_repository(self, files, name="app"):
        self.repository = make_repository(self.directory / name, files)
        self.workspace = Workspace(name, self.client)
        self.start_owner()
        return self.repository

    def start_owner(self):
        self.owner = self.deployment.spawn_function(run_owner_service, self.repository, None)
        self.owner.wait_for_log("Serving")

    def create_checkout(self, name="work"):
        self.update(root := self.directory / name)
        return root

    def update(self, root, revision=None):
        return update_checkout(self.workspace, root, revision)

    def submit(self, directory, *paths, **options):
        return submit_changes(self.workspace, directory, SubmitOptions(paths=paths, **options))

    def get_head(self):
        return self.client.head(self.workspace.name)

    def read_text(self, path):
        return self.workspace.read(path).text

    def list_paths(self):
        return [entry.path for entry in self.workspace.list(recursive=True).entries]


def write_files(root, files):
    """Write `files`, as `{path: content}`, under `root`. None deletes the file."""
    for path, content in files.items():
        file = root / path
        if content is None:
            file.unlink()
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())


def replace_text(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1))


def get_status(root):
    return run_git(root, "status", "--porcelain").splitlines()


def stage_tree(root):
    """Run `git add --all` in `root`, and return the tree's id."""
    run_git(root, "add", "--all")
    return run_git(root, "write-tree")


def list_entries(root):
    """Return the sorted paths of the files, symlinks and directories in the working tree `root`."""
    paths = []
    for directory, directory_names, file_names in root.walk():
        directory_names[:] = [name for name in directory_names if name != ".git"]
        paths += [directory / name for name in directory_names + file_names]
    return sorted(path for path in paths if not path.name.startswith(".git"))


def change_randomly(root, random, count):
    """Make `count` changes under `root`. The same seed makes the same ones in an equal tree."""
    for _ in range(count):
        entries = list_entries(root)
        target = root.joinpath(*random.choices(_NAMES, k=random.randint(1, 3)))
        action = random.choice(
            ["text"] * 3 + ["edit"] * 4 + ["binary", "link", "chmod", "move", "delete"]
        )
        existing = random.choice(entries) if entries else None
        is_file = existing is not None and existing.is_file(follow_symlinks=False)
        if action == "text":
            ending, label = random.choice(["\n", "\n", "\r\n"]), random.randrange(10**6)
            text = "$Id$\n" + LINES.replace("line", f"line {label}")
            _clear_path(root, target).write_bytes(text.replace("\n", ending).encode())
        elif action == "binary":
            _clear_path(root, target).write_bytes(
                b"\0\r\n" + random.randbytes(random.randrange(200))
            )
        elif action == "link":
            _clear_path(root, target).symlink_to(f"../target-{random.randrange(100)}")
        elif action == "edit" and is_file:
            lines = existing.read_bytes().split(b"\n")
            lines.insert(random.randrange(len(lines)), b"edit %d" % random.randrange(10**6))
            existing.write_bytes(b"\n".join(lines))
        elif action == "chmod" and is_file:
            existing.chmod(existing.stat().st_mode ^ 0o111)
        elif action == "delete" and existing:
            _clear_path(root, existing)
        elif action == "move" and existing and not _is_nested(existing, target):
            existing.rename(_clear_path(root, target))


def _is_nested(first, second):
    return first.is_relative_to(second) or second.is_relative_to(first)


def _clear_path(root, path):
    """Delete whatever is at `path` or in the way of its parent, and return `path`."""
    for parent in reversed(path.relative_to(root).parents[:-1]):
        if not (root / parent).is_dir(follow_symlinks=False):
            (root / parent).unlink(missing_ok=True)
            (root / parent).mkdir()
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
    return path
