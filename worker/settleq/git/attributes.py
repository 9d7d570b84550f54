"""The attributes of paths, from a long-lived `git check-attr`.

Git 2.39 cannot read attributes from a tree. So the process has a private working tree, which holds
only the `.gitattributes` files above the paths that it has been asked about. Git caches what it has
read, so the process is replaced when one of those files or the configuration changes.

libgit2 is not asked. It remembers macros from every commit that it has seen, it ignores quoted
patterns, and it cannot be interrupted.
"""

import os
import selectors
import shutil
import subprocess
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import pygit2

from settleq.git.command import GitCommand, GitError
from settleq.git.config import GitConfig
from settleq.git.repository import Repository
from settleq.git.trees import GitTree, find_child
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.text import quote_truncated
from settleq.tools.entries import REGULAR_FILE_MODES, TreeEntry

ATTRIBUTES_FILE_NAME = ".gitattributes"
MATCH_TIMEOUT_SECONDS = 5.0
"""The time that Git has for one batch of paths. Some patterns take exponential time."""
_BATCH_PATH_COUNT = 1000
_MAX_CACHED_PATH_COUNT = 10_000
_MAX_DIRECTORY_COUNT = 10_000
_READ_BYTES = 64 * 1024

UNSPECIFIED, SET, UNSET = "unspecified", "set", "unset"


class Attributes(NamedTuple):
    """The attributes that affect a file's blob, with the values that `git check-attr` prints."""

    text: str
    crlf: str
    eol: str
    ident: str
    filter: str
    working_tree_encoding: str

    @property
    def filter_name(self) -> str | None:
        return None if self.filter in (UNSPECIFIED, SET, UNSET) else self.filter or None

    @property
    def encoding(self) -> str | None:
        """The encoding of the file in a working tree, unless that is the blob's."""
        name = self.working_tree_encoding
        return None if name.lower() in (UNSPECIFIED, UNSET, "", "utf-8", "utf8") else name

    def format_settings(self) -> str:
        """Return the attributes as they follow a pattern in an attributes file."""
        prefixes = {UNSPECIFIED: "!", SET: "", UNSET: "-"}
        return " ".join(
            prefixes[value] + name if value in prefixes else f"{name}={value}"
            for name, value in zip(_NAMES, self, strict=True)
        )


_NAMES = tuple(name.replace("_", "-") for name in Attributes._fields)
_FIELDS_PER_PATH = 3 * len(_NAMES)
"""Git prints the path, the name and the value for each attribute."""


class AttributeFinder:
    """Finds attributes in `repository`, with a process whose working tree is `directory`."""

    def __init__(self, repository: Repository, directory: Path, timeout: float) -> None:
        self._repository = repository
        self._directory = directory
        self._timeout = timeout
        self._process: _CheckAttrProcess | None = None
        self._config: GitConfig | None = None
        self._blob_ids: dict[str, str | None] = {}
        """The attributes file, if any, in each directory that the process has been asked about."""
        self._cache: dict[str, Attributes] = {}

    def find_attributes(
        self,
        config: GitConfig,
        tree: pygit2.Tree,
        paths: Collection[str],
        new_files: Mapping[str, TreeEntry | None] = frozendict(),
    ) -> dict[str, Attributes]:
        """Return the attributes of each of `paths` in `tree`, under the current `config`.

        `new_files` replaces or deletes the attributes files at its paths. Raises `WorkspaceError`
        (`too_large`) if Git times out, and `GitError` if it fails.
        """
        files = _find_attributes_files(self._repository.git, tree, paths, new_files)
        try:
            process = self._prepare_process(config, files)
            attributes = {path: self._cache[path] for path in paths if path in self._cache}
            unknown_paths = (path for path in paths if path not in attributes)
            for batch in batched(unknown_paths, _BATCH_PATH_COUNT, strict=False):
                attributes.update(zip(batch, process.query(batch, self._timeout), strict=True))
        except BaseException:
            self.close()  # The process or its working tree may be halfway through a change.
            raise
        self._cache |= attributes
        if len(self._cache) > _MAX_CACHED_PATH_COUNT:
            self._cache.clear()
        return attributes

    def close(self) -> None:
        """End the process, and delete its working tree. The next call starts another."""
        if self._process:
            self._process.kill()
        self._process, self._blob_ids, self._cache = None, {}, {}
        shutil.rmtree(self._directory, ignore_errors=True)

    def _prepare_process(
        self, config: GitConfig, files: Mapping[str, TreeEntry | None]
    ) -> _CheckAttrProcess:
        """Return a process that has `config`, and the attributes `files` of some directories."""
        blob_ids = {prefix: file.object_id if file else None for prefix, file in files.items()}
        if (
            self._process is None
            or not self._process.is_running
            or config is not self._config
            or len(self._blob_ids) > _MAX_DIRECTORY_COUNT
            or any(self._blob_ids.get(prefix, id_) != id_ for prefix, id_ in blob_ids.items())
        ):
            self.close()
            self._process, self._config = self._start_process(config), config
        for prefix, file in files.items():
            if file and prefix not in self._blob_ids:
                self._write_file(prefix, file)
        self._blob_ids |= blob_ids
        return self._process

    def _start_process(self, config: GitConfig) -> _CheckAttrProcess:
        # If the directory could not be deleted, Git would read the files that are left in it.
        self._repository.permissions.create_directory(self._directory.parent)
        self._directory.mkdir()
        self._repository.permissions.apply(self._directory)
        git = self._repository.command.derive(
            directory=self._directory,
            environment={
                "GIT_WORK_TREE": str(self._directory),
                "GIT_INDEX_FILE": f"{self._directory}/.git/absent",
                "GIT_FLUSH": "1",
            },
            config={"core.attributesFile": config.global_attributes_file, "attr.tree": ""},
        )
        return _CheckAttrProcess(git)

    def _write_file(self, prefix: str, file: TreeEntry) -> None:
        if ".." in prefix.split("/"):
            raise WorkspaceError(
                "reserved_path",
                f"Path {quote_truncated(prefix)} leaves its tree. Delete it with Git.",
            )
        permissions = self._repository.permissions
        directory = Path(f"{self._directory}/{os.fsdecode(_encode_path(prefix))}")
        path = permissions.create_directory(directory) / ATTRIBUTES_FILE_NAME
        path.write_bytes(file.read_content())
        permissions.apply(path)


class _CheckAttrProcess:
    def __init__(self, git: GitCommand) -> None:
        self._process = git.start_process("check-attr", "--stdin", "-z", *_NAMES, is_detached=True)
        self.kill = weakref.finalize(self, _kill_process, self._process)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def query(self, paths: Sequence[str], timeout: float) -> Iterator[Attributes]:
        request = b"".join(_encode_path(path) + b"\0" for path in paths)
        response = self._exchange(request, len(paths) * _FIELDS_PER_PATH, Deadline(timeout))
        values = response.split(b"\0")[2::3]
        if (index := len(values) // len(_NAMES)) < len(paths):
            raise WorkspaceError(
                "too_large",
                f"Git did not find the attributes of {quote_truncated(paths[index])} within"
                f" {timeout:g} s. Simplify the patterns with many wildcards in"
                f" {ATTRIBUTES_FILE_NAME}.",
            )
        return map(_decode_attributes, batched(values, len(_NAMES), strict=True))

    def _exchange(self, request: bytes, field_count: int, deadline: Deadline) -> bytes:
        """Send `request`, and return the response: `field_count` fields, or fewer at `deadline`."""
        stdin, stdout, stderr = self._process.stdin, self._process.stdout, self._process.stderr
        assert stdin is not None
        assert stdout is not None
        assert stderr is not None
        response, diagnostics = bytearray(), b""
        os.set_blocking(stdin.fileno(), False)
        with selectors.PollSelector() as selector:
            selector.register(stdin, selectors.EVENT_WRITE)
            selector.register(stdout, selectors.EVENT_READ)
            selector.register(stderr, selectors.EVENT_READ)
            while field_count and (events := selector.select(deadline.remaining_seconds)):
                for key, _ in events:
                    if key.fileobj is stdin:
                        request = _write_available(key.fd, request)
                        if not request:
                            selector.unregister(stdin)
                    elif not (data := os.read(key.fd, _READ_BYTES)):
                        raise GitError(
                            "check-attr", self._process.wait(), diagnostics + stderr.read()
                        )
                    elif key.fileobj is stdout:
                        response += data
                        field_count -= data.count(0)
                    else:
                        diagnostics = data
        return bytes(response[: response.rfind(0) + 1])


def _write_available(descriptor: int, data: bytes) -> bytes:
    """Write as much of `data` as fits into the pipe `descriptor`, and return the remainder."""
    try:
        return data[os.write(descriptor, data) :]
    except BrokenPipeError:  # The end of the output reports the failure.
        return b""


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()


def _find_attributes_files(
    git: pygit2.Repository,
    tree: pygit2.Tree,
    paths: Collection[str],
    new_files: Mapping[str, TreeEntry | None],
) -> dict[str, TreeEntry | None]:
    """Return the attributes file, or None, by the prefix of each directory above `paths`."""
    subtrees: dict[str, pygit2.Object | None] = {"": tree}
    for directory in {path.rpartition("/")[0] for path in paths} - {""}:
        prefix = ""
        for name in directory.split("/"):
            parent, prefix = subtrees[prefix], f"{prefix}{name}/"
            if prefix not in subtrees:
                subtrees[prefix] = find_child(parent, name)
    files: dict[str, TreeEntry | None] = {}
    for prefix, subtree in subtrees.items():
        file = None
        if prefix + ATTRIBUTES_FILE_NAME in new_files:
            file = new_files[prefix + ATTRIBUTES_FILE_NAME]
        elif isinstance(subtree, pygit2.Tree):
            file = GitTree(git, subtree).find_entry(ATTRIBUTES_FILE_NAME)
        files[prefix] = file if file and file.mode in REGULAR_FILE_MODES else None
    return files


@lru_cache(maxsize=256)
def _decode_attributes(values: tuple[bytes, ...]) -> Attributes:
    return Attributes(*(value.decode(errors="replace") for value in values))


def _encode_path(path: str) -> bytes:
    return path.encode(errors="surrogateescape")
