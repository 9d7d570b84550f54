"""Fetching the objects that a partial clone lacks, which libgit2 cannot do."""

import logging
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched

import pygit2
from pygit2.enums import FileMode

from settleq.git.attributes import ATTRIBUTES_FILE_NAME
from settleq.git.command import GitError
from settleq.git.repository import Repository
from settleq.git.trees import find_child
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.path_quoting import decode_path

log = logging.getLogger(__name__)

FETCH_TIMEOUT_SECONDS = 20.0
"""The time for all the fetches of one operation. It is below a client's default timeout."""
_BATCH_OBJECT_COUNT = 2000
"""Each complete batch is kept, so a retry after a timeout continues."""
_MAX_SINGLE_FETCH_COUNT = 3
"""Enough for a root tree, an attributes file and a blob."""
_FETCH_OPTIONS = (
    "--quiet",
    "--no-tags",
    "--no-write-fetch-head",
    "--no-auto-maintenance",
    "--recurse-submodules=no",
    "--filter=blob:none",
    "--stdin",
)
_MISSING_ID = re.compile(r"(?:\A'?|object not found.*\(|Unable to read tree )([0-9a-f]{40})")


def find_missing_id(error: Exception) -> str | None:
    """Return the id of the object for whose absence pygit2 raised `error`, if that is the cause."""
    match = (
        _MISSING_ID.search(str(error)) if isinstance(error, KeyError | pygit2.GitError) else None
    )
    return match[1] if match else None


class ObjectFetcher:
    """Fetches missing objects into `repository`, for up to `timeout` seconds in each call."""

    def __init__(self, repository: Repository, timeout: float = FETCH_TIMEOUT_SECONDS) -> None:
        self._repository = repository
        self._timeout = timeout

    def call_with_objects[T](
        self, function: Callable[[], T], list_needed_ids: Callable[[], Iterable[str]] = tuple
    ) -> T:
        """Return `function()`. In a partial clone, fetch each object that it lacks and repeat it.

        If it lacks many, all that `list_needed_ids` names are fetched together. Raises
        `WorkspaceError` (`object_unavailable`) if a fetch fails or times out.
        """
        deadline, fetched_ids = None, set()
        while True:
            try:
                return function()
            except (KeyError, pygit2.GitError) as error:
                missing_id = find_missing_id(error)
                if missing_id is None or not self._repository.list_promisor_remotes():
                    raise
            if missing_id in fetched_ids:
                raise _build_fetch_error("its remote did not send them")
            fetched_ids.add(missing_id)
            deadline = deadline or Deadline(self._timeout)
            object_ids = {missing_id}
            if len(fetched_ids) > _MAX_SINGLE_FETCH_COUNT:
                object_ids.update(self._iter_missing_ids(list_needed_ids))
            self._fetch_objects(object_ids, deadline)

    def iter_path_ids(self, tree_id: str, paths: Sequence[str]) -> Iterator[str]:
        """Yield the objects that a change of `paths` in `tree_id` may read.

        They are the objects at and under each path, and the trees and attributes files above it.
        No path means the whole tree.
        """
        objects = self._repository.git.odb
        if not objects.exists(tree_id):
            return
        for path in map(decode_path, paths or [""]):
            entry: pygit2.Object | None = self._repository.git[tree_id]
            for name in path.split("/") if path else ():
                if not isinstance(entry, pygit2.Tree) or not objects.exists(entry.id):
                    break
                if (attributes_file := find_child(entry, ATTRIBUTES_FILE_NAME)) is not None:
                    yield from self._iter_entry_ids(attributes_file)
                entry = find_child(entry, name)
            if entry is not None:
                yield from self._iter_entry_ids(entry)

    def _iter_entry_ids(self, entry: pygit2.Object) -> Iterator[str]:
        if isinstance(entry, pygit2.Tree) and self._repository.git.odb.exists(entry.id):
            for child in entry:
                yield from self._iter_entry_ids(child)
        elif entry.filemode != FileMode.COMMIT:
            yield str(entry.id)

    def _iter_missing_ids(self, list_ids: Callable[[], Iterable[str]]) -> Iterator[str]:
        objects = self._repository.git.odb
        try:
            yield from (object_id for object_id in list_ids() if not objects.exists(object_id))
        except KeyError, pygit2.GitError, WorkspaceError:
            return  # The repeated call reports it, or has the tree that is missing now.

    def _fetch_objects(self, object_ids: Iterable[str], deadline: Deadline) -> None:
        for batch in batched(object_ids, _BATCH_OBJECT_COUNT, strict=False):
            try:
                if not any(
                    self._try_fetch(remote, batch, deadline)
                    for remote in self._repository.list_promisor_remotes()
                ):
                    raise _build_fetch_error("`git fetch` failed")
            except subprocess.TimeoutExpired:
                raise _build_fetch_error(f"`git fetch` took over {self._timeout:g} s") from None

    def _try_fetch(self, remote: str, object_ids: Iterable[str], deadline: Deadline) -> bool:
        """Do what Git does for a missing object. A tree arrives with its subtrees, but no blob."""
        git = self._repository.command.derive(config={"fetch.negotiationAlgorithm": "noop"})
        request = "".join(f"{object_id}\n" for object_id in object_ids).encode()
        try:
            git.run(
                "fetch",
                *_FETCH_OPTIONS,
                "--",
                remote,
                input=request,
                timeout=deadline.remaining_seconds,
            )
        except GitError as error:  # Only the log has Git's message, which can name private hosts.
            log.warning("Cannot fetch missing objects from the remote %s. %s", remote, error)
            return False
        return True


def _build_fetch_error(reason: str) -> WorkspaceError:
    return WorkspaceError(
        "object_unavailable",
        f"The owner's repository is a partial clone that lacks the needed objects, and {reason}."
        " Try again. If that fails, ask its operator to restore access to its remote, or to serve"
        " a full clone.",
    )
