"""The permissions that `core.sharedRepository` requires of new files and directories."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from settleq.protocol.errors import SetupError
from settleq.protocol.text import quote_truncated

_ADDED_BITS = frozendict(
    dict.fromkeys(("umask", "false", "no", "off", "", "0"), 0)
    | dict.fromkeys(("group", "true", "yes", "on", "1"), 0o660)
    | dict.fromkeys(("all", "world", "everybody", "2"), 0o664)
)
_READ_BITS, _WRITE_BITS = 0o444, 0o222


class SharedPermissions:
    """The permissions of a repository whose `core.sharedRepository` is `setting`.

    The constructor raises `SetupError` if Git would reject `setting`.
    """

    def __init__(self, setting: str) -> None:
        name = setting.lower().lstrip("0")
        self._is_exact = name not in _ADDED_BITS
        if self._is_exact and not re.fullmatch("[67][0-7]{2}", name):
            raise SetupError(
                f"Git's `core.sharedRepository` is {quote_truncated(setting)}. Set it to `group`,"
                " `all`, `umask` or a file mode such as 0660."
            )
        self._bits = int(name, 8) & 0o666 if self._is_exact else _ADDED_BITS[name]

    def apply(self, path: str | Path | int) -> None:
        """Give the new file or directory at `path`, or with that descriptor, Git's mode for it.

        It makes no system call in a repository that is not shared.
        """
        if not self._bits:
            return
        old_mode = os.stat(path).st_mode  # noqa: PTH116
        bits = self._bits if old_mode & stat.S_IWUSR else self._bits & ~_WRITE_BITS
        mode = (old_mode & ~0o777 if self._is_exact else old_mode) | bits
        if stat.S_ISDIR(mode):
            mode |= (mode & _READ_BITS) >> 2 | (stat.S_ISGID if mode & 0o060 else 0)
        if mode != old_mode:
            with suppress(PermissionError):  # Another user created it, and so has set its mode.
                os.chmod(path, stat.S_IMODE(mode))  # noqa: PTH101

    def create_directory(self, directory: Path) -> Path:
        """Create `directory` and its parents where they are missing, and return it."""
        if not directory.is_dir():
            if not directory.parent.exists():
                self.create_directory(directory.parent)
            directory.mkdir(exist_ok=True)
            self.apply(directory)
        return directory
