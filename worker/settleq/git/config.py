"""Git's configuration as the `git` program reads it, and detection of a change to its files."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from settleq.git.command import GitCommand

# Files are compared for every edit, and strings are much faster than `Path` objects.
# ruff: noqa: PTH111, PTH118, PTH120, PTH123

_INCLUDE_KEY = re.compile(r"include\.path|includeif\..*\.path", re.DOTALL)
_FALSE_VALUES = frozenset({"", "0", "false", "no", "off"})


class GitConfig:
    """A snapshot of the configuration of `git`, and of the attributes files outside its trees.

    `git_directory` and `common_directory` differ in a linked worktree. The constructor raises
    `GitError` if the configuration is invalid.
    """

    def __init__(self, git: GitCommand, git_directory: Path, common_directory: Path) -> None:
        self._git = git
        self._git_directory = git_directory
        self._common_directory = common_directory
        self.values: dict[str, str] = {}
        """The last value of each key, whose section and name are in lower case."""
        self._contents: dict[str, bytes | None] = {}
        # Each file is read before Git reads it, so that no concurrent change goes unnoticed.
        paths = set(self._iter_standard_paths())
        while not paths <= self._contents.keys():
            self._contents = _read_files(paths | self._contents.keys())
            paths = self._load_values()

    @property
    def is_current(self) -> bool:
        """Whether no file has changed. Timestamps are too coarse, so contents are compared."""
        return _read_files(self._contents) == self._contents

    @property
    def global_attributes_file(self) -> str:
        """The absolute path of the user's attributes file, or "" if that is disabled."""
        path = self.values.get("core.attributesfile", get_xdg_path("attributes"))
        return path and _resolve_path(self._git, str(self._git.directory), path)

    def is_enabled(self, key: str) -> bool:
        """Return whether `key` has a value, other than false."""
        return self.values.get(key, "").lower() not in _FALSE_VALUES

    def _load_values(self) -> set[str]:
        """Set `values`, and return the files that they come from or refer to."""
        fields = os.fsdecode(self._git.run("config", "--list", "--show-origin", "-z").stdout)
        self.values, paths = {}, set()
        for origin, item in re.findall(r"([^\0]*)\0([^\0]*)\0", fields):
            key, separator, value = item.partition("\n")
            self.values[key] = value if separator else "true"
            path = os.path.join(self._git.directory, origin.removeprefix("file:"))
            if origin.startswith("file:"):
                paths.add(path)
            if _INCLUDE_KEY.fullmatch(key):
                paths.add(_resolve_path(self._git, os.path.dirname(path), value))
            if key.startswith("includeif.onbranch:"):
                paths.add(f"{self._git_directory}/HEAD")
        return paths | {self.global_attributes_file}

    def _iter_standard_paths(self) -> Iterator[str]:
        yield from _find_system_paths()
        yield from (os.environ.get(f"GIT_CONFIG_{scope}", "") for scope in ("SYSTEM", "GLOBAL"))
        yield from map(get_xdg_path, ("config", "attributes"))
        yield os.path.expanduser("~/.gitconfig")
        yield f"{self._common_directory}/config"
        yield f"{self._common_directory}/info/attributes"
        yield f"{self._git_directory}/config.worktree"


def _resolve_path(git: GitCommand, directory: str, path: str) -> str:
    """Expand the configured `path` as Git does. A relative one starts at `directory`."""
    if path.startswith("%(prefix)/"):
        path = git.derive(config={"settleq.path": path}).read_text(
            "config", "--type=path", "settleq.path"
        )
    return os.path.join(directory, os.path.expanduser(path))


def find_system_attributes_file() -> str:
    """Return the path of the system's attributes file, or "" if Git reads none."""
    if os.environ.get("GIT_ATTR_NOSYSTEM", "").lower() not in _FALSE_VALUES:
        return ""
    paths = sorted(path for path in _find_system_paths() if path.endswith("attributes"))
    return next((path for path in paths if os.access(path, os.R_OK)), "")


def get_xdg_path(name: str) -> str:
    """Return the default path of the user's Git file `name`."""
    return f"{os.environ.get('XDG_CONFIG_HOME') or os.path.expanduser('~/.config')}/git/{name}"


@cache
def _find_system_paths() -> frozenset[str]:
    """Return the paths at which Git may read the system's configuration and attributes."""
    git = GitCommand(Path("/"))
    paths = re.findall(r"(?m)^GIT_(?:ATTR|CONFIG)_SYSTEM=(.*)", git.read_text("var", "-l"))
    if not paths:  # Git reports them from version 2.42.
        prefix = Path(git.read_text("--exec-path")).parent.parent
        directories = "/etc", "/opt/homebrew/etc", "/usr/local/etc", f"{prefix}/etc"
        paths = [f"{path}/git{name}" for path in directories for name in ("attributes", "config")]
    return frozenset(paths)


def _read_files(paths: Iterable[str]) -> dict[str, bytes | None]:
    # Most of these paths do not exist, and `os.access` is much faster than an exception.
    return {path: _read_file(path) if os.access(path, os.R_OK) else None for path in paths}


def _read_file(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError, IsADirectoryError:
        return None
