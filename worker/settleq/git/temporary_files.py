"""Temporary files, which an owner writes before it renames or links them into a repository."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from settleq.git.permissions import SharedPermissions

READ_ONLY_MODE = 0o444
WRITABLE_MODE = 0o666


class TemporaryFileWriter:
    """A writer of sequentially numbered files in `directory`, which the constructor deletes.

    The files get the repository's `permissions`. Only `write` needs a writable disk.
    """

    def __init__(self, directory: Path, permissions: SharedPermissions) -> None:
        self.permissions = permissions
        self._directory = directory
        self._file_numbers = count()
        self.delete_files()

    def write(self, content: bytes, mode: int) -> str:
        """Create a file with `content` and the permissions `mode`, and return its path.

        The file is not flushed. Raises `OSError` if it cannot be written.
        """
        while True:
            path = f"{self._directory}/{next(self._file_numbers)}"
            try:
                with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
                    self.permissions.apply(file.fileno())
                    file.write(content)
            except FileNotFoundError:
                self._directory.mkdir()
                self.permissions.apply(self._directory)
            except FileExistsError:  # The disk was read-only when the files were to be deleted.
                continue
            else:
                return path

    @contextmanager
    def create_directory(self) -> Iterator[Path]:
        """Yield a new directory, and delete it after the block. Raises `OSError`."""
        parent = self.permissions.create_directory(self._directory)
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as directory:
            self.permissions.apply(directory)
            yield Path(directory)

    def delete_files(self) -> None:
        """Delete every file that can be deleted."""
        shutil.rmtree(self._directory, ignore_errors=True)
