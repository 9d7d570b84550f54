"""Writing the result of a merge into a working tree that other programs may be saving files in.

Git checks a file and then overwrites it, and loses a save between the two. Here, Git writes the new
files to a directory in `.git`. Each is then swapped with the old file, which is checked only when
no program can open it any more. If it has changed, it is swapped back.

Every step can be repeated, because the contents of that directory show which steps are done.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from settleq.checkout.atomic_files import (
    DIRECTORY_FINGERPRINT,
    exchange_paths,
    is_directory,
    is_open_for_writing,
    move_exclusively,
    read_fingerprint,
    supports_exchange,
    supports_leases,
)
from settleq.checkout.repository import STATE_DIRECTORY, CheckoutRepository
from settleq.checkout.state import FileUpdate
from settleq.protocol.paths import iter_ancestors

NEW_FILES_NAME = "new"
SAVED_REASON = "it was being changed, so it is kept. Run `settleq checkout` again"
_OBSTRUCTED_REASON = (
    "a file or directory that Git does not track is in its way, and is kept. Move that away, and"
    " run `settleq checkout` again"
)
_RETAINED_REASON = "its local changes belong in a path that could not be written, so it is kept"
RESCUE_DIRECTORY = f"{STATE_DIRECTORY}/rescued"


@dataclass
class _SkipError(Exception):
    reason: str


class WorkingTreeWriter:
    """Moves the files that Git has written under `directory` into the tree of `repository`."""

    def __init__(self, repository: CheckoutRepository, directory: Path) -> None:
        self._root = repository.root
        self._new_directory = directory / NEW_FILES_NAME
        self._old_directory = directory / "old"
        allocate_path = repository.trees.allocate_path
        self._can_exchange = supports_exchange(allocate_path(), allocate_path())
        self._has_leases = supports_leases(allocate_path())
        self._skipped: dict[str, str] = {}

    def apply_updates(
        self, updates: Sequence[FileUpdate], skipped: dict[str, str], advance: Callable[[int], None]
    ) -> dict[str, str]:
        """Apply `updates`. Return `skipped`, and the reason for each path that is not updated."""
        self._skipped = dict(skipped)
        self._old_directory.mkdir(exist_ok=True)
        for index, update in _order_updates(updates):
            old_file = self._old_directory / str(index)
            try:
                if update.holds_local_change and self._skipped and not os.path.lexists(old_file):
                    raise _SkipError(_RETAINED_REASON)
                self._apply_update(update, old_file)
            except _SkipError as error:
                self._skipped[update.path] = error.reason
            except OSError as error:
                self._skipped[update.path] = f"it cannot be written: {error.strerror}"
            advance(1)
        return self._skipped

    def _apply_update(self, update: FileUpdate, old_file: Path) -> None:
        is_file = DIRECTORY_FINGERPRINT not in (update.old, update.new)
        if update.old and update.new and is_file and self._can_exchange:
            self._replace_file(update)
            return
        if update.old == DIRECTORY_FINGERPRINT:
            with suppress(OSError):  # As with Git, a submodule's files stay.
                self._resolve_target(update.path).rmdir()
        elif update.old:
            self._remove_file(update, old_file)
        if update.new:
            self._add_entry(update.path)
        else:
            self._remove_empty_directories(iter_ancestors(update.path))

    def _replace_file(self, update: FileUpdate) -> None:
        staged_file, target = self._new_directory / update.path, self._resolve_target(update.path)
        if (fingerprint := read_fingerprint(staged_file)) is None:  # It was rescued.
            raise _SkipError(SAVED_REASON)
        if fingerprint == update.new:
            if (target_fingerprint := read_fingerprint(target)) == update.new:
                return
            if target_fingerprint != update.old or self._has_writer(target):
                raise _SkipError(SAVED_REASON)
            exchange_paths(staged_file, target)
        if not self._is_unchanged(staged_file, update.old):
            with suppress(OSError):
                exchange_paths(staged_file, target)
            if not self._is_unchanged(staged_file, update.new):
                raise self._rescue_file(staged_file, update.path)
            raise _SkipError(SAVED_REASON)

    def _remove_file(self, update: FileUpdate, old_file: Path) -> None:
        target = self._resolve_target(update.path)
        if not os.path.lexists(old_file):
            if not os.path.lexists(target):
                return
            if not self._is_unchanged(target, update.old):
                raise _SkipError(SAVED_REASON)
            target.rename(old_file)
        if not self._is_unchanged(old_file, update.old):
            try:
                move_exclusively(old_file, target)
            except OSError:
                raise self._rescue_file(old_file, update.path) from None
            raise _SkipError(SAVED_REASON)

    def _add_entry(self, path: str) -> None:
        """Move the staged file or directory `path` in, and merge it with an existing directory."""
        source, target = self._new_directory / path, self._resolve_target(path)
        if not os.path.lexists(source):
            return
        if is_directory(target):
            if is_directory(source):
                for child in source.iterdir():
                    self._add_entry(f"{path}/{child.name}")
                return
            with suppress(OSError):
                for directory, _, _ in target.walk(top_down=False):
                    directory.rmdir()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            move_exclusively(source, target)
        except OSError:
            if (fingerprint := read_fingerprint(target)) is None:
                raise
            if fingerprint != read_fingerprint(source):
                self._skipped[path] = _OBSTRUCTED_REASON

    def _resolve_target(self, path: str) -> Path:
        """Return `path` in the working tree, which it must not leave through a symlink."""
        for ancestor in iter_ancestors(path):
            if not is_directory(parent := self._root / ancestor) and os.path.lexists(parent):
                raise _SkipError(_OBSTRUCTED_REASON)
        return self._root / path

    def _remove_empty_directories(self, paths: Iterable[str]) -> None:
        with suppress(OSError):
            for directory in map(self._root.joinpath, paths):
                if directory.samefile(os.curdir):  # The user's shell is in it.
                    return
                directory.rmdir()

    def _is_unchanged(self, file: Path, fingerprint: str | None) -> bool:
        # A writer could close the file between the two checks, so the content is read last.
        return not self._has_writer(file) and read_fingerprint(file) == fingerprint

    def _has_writer(self, file: Path) -> bool:
        return self._has_leases and file.is_file() and is_open_for_writing(file)

    def _rescue_file(self, file: Path, path: str) -> _SkipError:
        """Keep `file`, which is one of two versions of `path` that were saved during its swap."""
        rescued_path = f"{RESCUE_DIRECTORY}/{uuid4().hex}"
        (self._root / RESCUE_DIRECTORY).mkdir(exist_ok=True)
        file.rename(self._root / rescued_path)
        return _SkipError(
            f"it was saved twice during its update. The other version is {rescued_path}"
        )


def _order_updates(updates: Sequence[FileUpdate]) -> Iterator[tuple[int, FileUpdate]]:
    """Yield `updates` with their indexes: deletions first, since they make room.

    A file with a local change is deleted only after the writes, one of which has that change. The
    writes that need its path come last.
    """
    late_paths = {update.path for update in updates if update.holds_local_change}
    late_directories = {ancestor for path in late_paths for ancestor in iter_ancestors(path)}

    def compute_phase(update: FileUpdate) -> int:
        if update.new is None:
            return 2 if update.holds_local_change else 0
        is_blocked = update.path in late_directories or not late_paths.isdisjoint(
            iter_ancestors(update.path)
        )
        return 3 if is_blocked else 1

    return iter(sorted(enumerate(updates), key=lambda item: compute_phase(item[1])))
