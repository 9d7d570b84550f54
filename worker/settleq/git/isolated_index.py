"""Running Git's own conversions on content, in a temporary repository.

That repository has none of the user's configuration, so it has no filter, hook or monitor to run.
Its files are named `INDEX.KIND`, and each kind has one line of attributes. So no pattern and no
path of the served repository reaches it.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from settleq.git.attributes import UNSET, Attributes
from settleq.git.command import GitCommand, GitError
from settleq.git.config import GitConfig
from settleq.git.encodings import (
    MAX_ENCODED_BYTES,
    build_character_sample,
    build_encoding_error,
    decode_large_content,
    is_utf8_text,
)
from settleq.git.repository import Repository
from settleq.internal.spool import Spool
from settleq.protocol.errors import WorkspaceError
from settleq.tools.entries import TreeEntry

_PIECE_BYTES = 1024 * 1024
_INHERITED_KEYS = ("core.autocrlf", "core.checkroundtripencoding", "core.sharedrepository")
_CONFIG = frozendict(
    {
        "core.attributesFile": os.devnull,
        "core.fsmonitor": "false",
        "core.fsync": "none",
        "core.hooksPath": os.devnull,
        "core.looseCompression": "0",
        # It would refuse the LF text that `read` returns for a file whose checkout has CRLF.
        "core.safecrlf": "false",
    }
)
_BINARY = Attributes._make([UNSET] * len(Attributes._fields))
_ENCODING_FAILURE = re.compile(r"(?m)^fatal: (?=.*encod).*?'(\d+)\.\d+'")


class NewFile(NamedTuple):
    """The content `entry` for `path`, which has `attributes` and replaces `old_entry`."""

    path: str
    attributes: Attributes
    entry: TreeEntry
    old_entry: TreeEntry | None = None


def convert_files(
    repository: Repository, config: GitConfig, directory: Path, files: Sequence[NewFile]
) -> dict[str, TreeEntry]:
    """Return, by path, the entry that `git add` stores for each of `files` that it converts.

    `directory` is created and deleted. Raises `WorkspaceError` for content that is invalid in its
    encoding or too large for it, and `GitError` or `OSError` for any other failure.
    """
    with _create_index(repository, config, directory) as index:
        try:
            blob_ids = _add_files(index, files)
        except GitError as error:
            if failure := _ENCODING_FAILURE.search(error.stderr):
                raise _build_encoding_error(files[int(failure[1])]) from None
            raise
        converted = [
            (file, blob_ids[number])
            for number, file in enumerate(files)
            if blob_ids[number] != file.entry.object_id
        ]
        return dict(index.export_blobs(converted)) if converted else {}


def _add_files(index: _IsolatedIndex, files: Sequence[NewFile]) -> dict[int, str]:
    """Stage `files`, and return the blob id of each, by its number."""
    names, old_blob_ids, samples = [], {}, {}
    for number, file in enumerate(files):
        attributes, pieces = file.attributes, file.entry.iter_content()
        if attributes.encoding and (read_text := _find_text_reader(file, attributes.encoding)):
            is_large = file.entry.size > MAX_ENCODED_BYTES
            samples[number] = [build_character_sample(read_text())] if is_large else read_text()
            attributes, pieces = attributes._replace(working_tree_encoding=UNSET), read_text()
        names.append(name := index.write_file(number, attributes, pieces))
        # `text=auto` keeps CRLF if the index's blob has it. Git would ignore a missing blob, but
        # `size` raises for one.
        if file.old_entry and file.old_entry.size:
            old_blob_ids[name] = file.old_entry.object_id
    index.reset_entries(old_blob_ids)
    blob_ids = index.add_files(names)
    if samples:
        _validate_encodable(index, files, samples)
    return blob_ids


def _find_text_reader(file: NewFile, encoding: str) -> Callable[[], Iterator[bytes]] | None:
    """Return a function that yields the UTF-8 text of `file`, or None if Git is to decode it."""
    if is_utf8_text(file.entry):
        return file.entry.iter_content
    if file.entry.size > MAX_ENCODED_BYTES:
        return partial(decode_large_content, file.path, file.entry, encoding)
    return None


def _validate_encodable(
    index: _IsolatedIndex, files: Sequence[NewFile], samples: Mapping[int, Iterable[bytes]]
) -> None:
    """Raise `WorkspaceError` unless each of `samples` survives a checkout in its encoding."""
    index.reset_entries({})
    blob_ids = index.add_files([index.write_file(n, _BINARY, samples[n]) for n in samples])
    entries = {
        index.register_file(
            number,
            _BINARY._replace(working_tree_encoding=files[number].attributes.working_tree_encoding),
        ): blob_id
        for number, blob_id in blob_ids.items()
    }
    index.check_out(entries)
    for number, blob_id in index.add_files(entries).items():
        if blob_id != blob_ids[number]:
            raise _build_encoding_error(files[number])


def _build_encoding_error(file: NewFile) -> WorkspaceError:
    return build_encoding_error(file.path, file.attributes.working_tree_encoding)


@contextmanager
def _create_index(
    repository: Repository, config: GitConfig, directory: Path
) -> Iterator[_IsolatedIndex]:
    shutil.rmtree(directory, ignore_errors=True)
    try:
        yield _IsolatedIndex(repository, config, directory)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


class _IsolatedIndex:
    def __init__(self, repository: Repository, config: GitConfig, directory: Path) -> None:
        self._directory = directory
        self._git_directory = directory / ".git"
        self._kinds: dict[Attributes, int] = {}
        for name in ("objects/info", "refs", "info"):
            repository.permissions.create_directory(self._git_directory / name)
        (self._git_directory / "HEAD").write_text("ref: refs/heads/unused\n")
        alternates_file = self._git_directory / "objects/info/alternates"
        alternates_file.write_bytes(bytes(repository.common_directory / "objects"))
        self._git = GitCommand(
            directory,
            environment={
                "GIT_DIR": ".git",
                "GIT_ATTR_NOSYSTEM": "1",
                "GIT_CONFIG_NOSYSTEM": "1",
                "GIT_CONFIG_GLOBAL": os.devnull,
            },
            config=_CONFIG
            | {key: config.values[key] for key in _INHERITED_KEYS if key in config.values},
        )

    def register_file(self, number: int, attributes: Attributes) -> str:
        """Return a name for file `number` that has `attributes`."""
        if attributes not in self._kinds:
            self._kinds[attributes] = len(self._kinds)
            with (self._git_directory / "info/attributes").open("a", encoding="utf-8") as file:
                file.write(f"*.{self._kinds[attributes]} {attributes.format_settings()} !filter\n")
        return f"{number}.{self._kinds[attributes]}"

    def write_file(self, number: int, attributes: Attributes, pieces: Iterable[bytes]) -> str:
        """Do `register_file`, and write `pieces` to that file."""
        name = self.register_file(number, attributes)
        with (self._directory / name).open("wb") as file:
            file.writelines(pieces)
        return name

    def reset_entries(self, blob_ids: Mapping[str, str]) -> None:
        """Replace the entries of the index with `blob_ids`, by name."""
        (self._git_directory / "index").unlink(missing_ok=True)
        if lines := "".join(f"100644 {blob_id}\t{name}\n" for name, blob_id in blob_ids.items()):
            self._git.run("update-index", "--index-info", input=lines.encode())

    def check_out(self, blob_ids: Mapping[str, str]) -> None:
        """Write the files for `blob_ids`, by name, and leave the index empty."""
        self.reset_entries(blob_ids)
        self._git.run("checkout-index", "--all", "--force")
        self.reset_entries({})

    def add_files(self, names: Iterable[str]) -> dict[int, str]:
        """Stage the files `names`, and return the blob id of each entry, by its number."""
        # In the index's order, each entry is appended.
        lines = "".join(f"{name}\n" for name in sorted(names))
        self._git.run("update-index", "--add", "--stdin", input=lines.encode())
        entries = re.findall(r" (\w+) 0\t(\d+)\.", self._git.read_text("ls-files", "--stage"))
        return {int(number): blob_id for blob_id, number in entries}

    def export_blobs(self, blobs: Sequence[tuple[NewFile, str]]) -> Iterator[tuple[str, TreeEntry]]:
        """Yield a path and an entry, which outlives this index, for each file and id in `blobs`."""
        request_file = self._git_directory / "request"
        request_file.write_text("".join(f"{blob_id}\n" for _, blob_id in blobs))
        spool = Spool(self._directory)
        with (
            request_file.open("rb") as request,
            self._git.open_process("cat-file", "--batch", stdin=request) as (_, output),
        ):
            for file, blob_id in blobs:
                size = int(output.readline().split()[2])
                piece_sizes = (min(_PIECE_BYTES, size - n) for n in range(0, size, _PIECE_BYTES))
                read_pieces = spool.append(map(output.read, piece_sizes))
                output.readline()
                yield file.path, TreeEntry.from_pieces(blob_id, file.entry.mode, size, read_pieces)
