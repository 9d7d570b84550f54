"""A process that executes searches, one at a time: `python -m` this module, with a repository path.

RE2 takes linear time, but one call on a long line can still take minutes, and only the end of its
process interrupts it. It releases the GIL, so a search runs on a second thread, and at the timeout
the main thread sends the partial result and exits. Standard input is a socket to the parent.

It also executes any other read that must first fetch objects into a partial clone.
"""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec
import pygit2

from settleq.git.entries import collect_entries, strip_directory_suffix
from settleq.git.glob import iter_filtered_files, iter_glob_entries
from settleq.git.grep import GrepSearch
from settleq.git.partial_clone import ObjectFetcher
from settleq.git.reads import TreeReader, TreeRequest, build_failure
from settleq.git.repository import Repository
from settleq.protocol.reads import (
    Fetch,
    Glob,
    Grep,
    Listing,
    ReadFailure,
    ReadResponse,
    SearchRequest,
)
from settleq.protocol.values import Head


class SearchTask(msgspec.Struct, frozen=True):
    """A search at `head`, which may run for `timeout` seconds."""

    head: Head
    request: SearchRequest | TreeRequest
    timeout: float


class SearchOutcome(msgspec.Struct, frozen=True):
    """The response to a `SearchTask`. If `is_timed_out`, the process exits after sending it."""

    response: ReadResponse
    is_timed_out: bool = False


def serve_searches(repository_path: str, connection: Connection) -> NoReturn:
    """Execute the tasks from `connection`, and exit when it closes or a search times out."""
    try:
        repository = Repository(repository_path)
        git, fetcher = repository.git, ObjectFetcher(repository)
        executor = ThreadPoolExecutor(max_workers=1)
        while True:
            task = msgspec.msgpack.decode(connection.recv_bytes(), type=SearchTask)
            try:
                outcome = fetcher.call_with_objects(
                    partial(_execute_task, git, executor, task),
                    partial(_iter_needed_ids, git, fetcher, task),
                )
            except Exception as error:
                outcome = SearchOutcome(build_failure(error))
            connection.send_bytes(msgspec.msgpack.encode(outcome))
            if outcome.is_timed_out:
                break
    finally:
        os._exit(0)  # A normal exit would wait for the search's thread.


def _execute_task(git: pygit2.Repository, executor: Executor, task: SearchTask) -> SearchOutcome:
    head, request = task.head, task.request
    if not isinstance(request, SearchRequest):
        return SearchOutcome(TreeReader(git).execute_read(head, request))
    root, path = git[head.tree].peel(pygit2.Tree), strip_directory_suffix(request.path)
    if isinstance(request, Glob):
        listing = executor.submit(
            lambda: collect_entries(iter_glob_entries(root, path, request.pattern), path)
        )
        try:
            return SearchOutcome(Listing(head, listing.result(task.timeout)))
        except TimeoutError:
            message = (
                f"The glob did not finish within {task.timeout:g} s. Pass a subdirectory as `path`,"
                " or simplify `pattern`."
            )
            return SearchOutcome(ReadFailure("too_large", message), is_timed_out=True)
    search = GrepSearch(git, head, request)
    matches = executor.submit(
        lambda: search.search_entries(iter_filtered_files(root, path, request.glob))
    )
    try:
        return SearchOutcome(matches.result(task.timeout))
    except TimeoutError:
        return SearchOutcome(search.build_result("timeout"), is_timed_out=True)


def _iter_needed_ids(
    git: pygit2.Repository, fetcher: ObjectFetcher, task: SearchTask
) -> Iterator[str]:
    """Yield the blobs of `task`, if it reads many."""
    request = task.request
    if isinstance(request, Fetch):
        yield from fetcher.iter_path_ids(task.head.tree, request.paths)
    elif isinstance(request, Grep):
        root, path = git[task.head.tree].peel(pygit2.Tree), strip_directory_suffix(request.path)
        for entry in iter_filtered_files(root, path, request.glob):
            if entry.kind in ("file", "executable"):
                yield entry.id


if __name__ == "__main__":
    serve_searches(sys.argv[1], Connection(sys.stdin.fileno()))
