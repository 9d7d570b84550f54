"""Searches in child processes, with a pattern that takes RE2 minutes on one line."""

import random
from contextlib import closing
from queue import SimpleQueue

import pytest

from settleq import Head
from settleq.owner.search_pool import SearchPool
from settleq.protocol.decoding import encode_command
from settleq.protocol.reads import Grep
from tests.support.git import commit_files, make_repository, run_git
from tests.support.waiting import wait_until

SLOW_FILES = {
    "a.txt": f"{'a' * 1000}c\n",
    "slow.txt": random.Random(0).randbytes(5 * 1024 * 1024).translate(b"ab" * 128),
}
SLOW_SEARCH = Grep(id="slow", pattern="a[ab]{999}c")
QUICK_SEARCH = Grep(id="quick", pattern="c", path="a.txt")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return make_repository(tmp_path_factory.mktemp("search") / "app", SLOW_FILES)


@pytest.fixture(scope="module")
def head(repository):
    return Head(1, 1, "event", *run_git(repository, "rev-parse", "HEAD", "HEAD^{tree}").split())


@pytest.fixture
def responses():
    return SimpleQueue()


def open_pool(repository, responses, timeout):
    return closing(SearchPool(repository, lambda *response: responses.put(response), timeout))


def test_search_returns_partial_result_at_timeout_and_runs_once(repository, head, responses):
    with open_pool(repository, responses, timeout=0.5) as pool:
        for _ in range(3):
            assert pool.submit_search(head, SLOW_SEARCH) is None
        _, result = responses.get(timeout=60)
        assert [match.path for match in result.matches] == ["a.txt"]
        assert (result.truncated, result.limit, result.stopped_at) == (True, "timeout", "slow.txt")
        assert pool.submit_search(head, SLOW_SEARCH) == result
        assert not pool._processes

        pool.submit_search(head, QUICK_SEARCH)
        assert responses.get(timeout=60)[0] == "quick"


def test_slow_search_delays_no_other_and_ends_at_close(repository, head, responses):
    with open_pool(repository, responses, timeout=600) as pool:
        pool.submit_search(head, SLOW_SEARCH)
        wait_until(lambda: pool._processes)
        pool.submit_search(head, QUICK_SEARCH)
        assert responses.get(timeout=60)[0] == "quick"
        processes = list(pool._processes)
    assert [process.is_running for process in processes] == [False, False]
    assert responses.empty()


def test_search_reuses_process_and_replaces_it_when_killed(repository, head, responses):
    def search(request_id):
        pool.submit_search(head, Grep(id=request_id, pattern="c", path="a.txt"))
        assert responses.get(timeout=60)[1].matches
        (process,) = pool._processes
        return process

    with open_pool(repository, responses, timeout=60) as pool:
        process = search("first")
        assert search("second") is process
        process.kill()
        assert search("third") is not process


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_owner_serves_reads_and_edits_during_slow_search(owner_harness):
    commit_files(owner_harness.path, SLOW_FILES)
    owner = owner_harness.start_owner()
    workspace, redis = owner_harness.workspace, owner_harness.redis
    redis.rpush("settleq:reads:app", encode_command(SLOW_SEARCH))
    assert workspace.read("log").text == "end"
    workspace.edit("log", "end", "new end")
    assert not redis.exists("settleq:read:slow")
    assert workspace.grep("new", "log").matches
    owner_harness.stop_process(owner)
