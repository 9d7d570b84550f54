"""The rules and the limits for the entries of an `Apply`, whether inline or uploaded."""

from collections.abc import Iterable
from typing import NoReturn

from settleq.protocol.errors import RejectedError
from settleq.protocol.path_quoting import decode_path
from settleq.protocol.paths import iter_ancestors, validate_path, validate_tracked_path
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import SUBMODULE_MODE, ApplyEntry

MAX_BLOB_BYTES = 100 * 1024 * 1024
MAX_CHANGE_BYTES = 1024 * 1024 * 1024
MAX_CHANGED_FILES = 100_000
"""A move is two entries, and counts as one file."""
_MAX_DIRECTORY_COUNT = 200_000
_MAX_TOTAL_PATH_BYTES = 32 * 1024 * 1024
_NULL_OBJECT_ID = "0" * 40


class EntryValidator:
    """Validates the entries of one change, one at a time, so that memory stays bounded.

    Each method raises `RejectedError` with the code `malformed`, `bad_path` or `too_large`.
    """

    def __init__(self, *, is_uploaded: bool) -> None:
        self._is_uploaded = is_uploaded
        self._is_deleted_by_path: dict[str, bool] = {}
        self._source_paths: set[str] = set()
        self._directory_hashes: set[int] = set()
        self._content_bytes = 0
        self._path_bytes = 0

    def validate_all(self, entries: Iterable[ApplyEntry]) -> None:
        """Validate the complete change `entries`."""
        for entry in entries:
            self.add_entry(entry)
        self.validate_file_count()

    def add_entry(self, entry: ApplyEntry) -> None:
        """Validate `entry`, and the totals so far."""
        _validate_entry_paths(entry)
        _validate_entry_form(entry, is_uploaded=self._is_uploaded)
        path = decode_path(entry.path)
        if path in self._is_deleted_by_path:
            _raise_malformed(entry, "is listed more than once. List each path once")
        self._is_deleted_by_path[path] = bool(entry.delete)
        if entry.source is not None:
            self._source_paths.add(decode_path(entry.source))
        for directory in iter_ancestors(path):
            if hash(directory) in self._directory_hashes:
                break
            self._directory_hashes.add(hash(directory))
        self._content_bytes += entry.size or 0
        self._path_bytes += len(entry.path.encode()) + len((entry.source or "").encode())
        if len(self._is_deleted_by_path) > 2 * MAX_CHANGED_FILES:
            self.validate_file_count()
        _validate_total("bytes of content", self._content_bytes, MAX_CHANGE_BYTES)
        _validate_total("bytes of paths", self._path_bytes, _MAX_TOTAL_PATH_BYTES)
        _validate_total("directories", len(self._directory_hashes), _MAX_DIRECTORY_COUNT)

    def validate_file_count(self) -> None:
        """Validate the number of files, once every entry has been added."""
        move_count = sum(self._is_deleted_by_path.get(path, False) for path in self._source_paths)
        _validate_total("files", len(self._is_deleted_by_path) - move_count, MAX_CHANGED_FILES)


def validate_blob_size(path: str, size: int) -> None:
    """Raise `RejectedError` with the code `too_large` if the file at `path` exceeds the limit."""
    if size > MAX_BLOB_BYTES:
        raise RejectedError(
            "too_large",
            f"The file {quote_truncated(path)} is {size:,} bytes, over the limit of"
            f" {MAX_BLOB_BYTES:,} (100 MiB). Leave it out, or commit it with Git.",
        )


def _validate_entry_paths(entry: ApplyEntry) -> None:
    is_tracked = entry.delete or entry.expect not in (None, "absent", "any")
    (validate_tracked_path if is_tracked else validate_path)(entry.path)
    if entry.source is not None:
        validate_tracked_path(entry.source)


def _validate_entry_form(entry: ApplyEntry, *, is_uploaded: bool) -> None:
    contents = entry.text, entry.base64, entry.size, entry.source
    content_count = sum(content is not None for content in contents)
    if entry.delete:
        if content_count or entry.mode or entry.id:
            _raise_malformed(entry, "sets `delete` and a new value. Set only one of them")
    elif entry.mode == SUBMODULE_MODE:
        if content_count or entry.id in (None, _NULL_OBJECT_ID):
            _raise_malformed(entry, "is a submodule. Set only `id`, to a commit id that is not 0")
    elif content_count != 1 or (entry.source is None and is_uploaded != (entry.size is not None)):
        content_fields = "`size`" if is_uploaded else "`text`, `base64`"
        _raise_malformed(entry, f"must set exactly one of {content_fields}, `source` and `delete`")
    elif entry.size is not None:
        validate_blob_size(entry.path, entry.size)


def _validate_total(unit: str, total: int, limit: int) -> None:
    if total > limit:
        raise RejectedError(
            "too_large",
            f"The change has at least {total:,} {unit}, over the limit of {limit:,}. Split it into"
            " several changes.",
        )


def _raise_malformed(entry: ApplyEntry, reason: str) -> NoReturn:
    raise RejectedError("malformed", f"The entry {quote_truncated(entry.path)} {reason}.")
