"""The transfer of packs from the owner."""

from queue import SimpleQueue
from random import Random
from uuid import uuid4

import pytest
from msgspec.structs import replace

from settleq import NoEffectError
from settleq.checkout import remote
from settleq.git.repository import Repository
from settleq.owner.checkout_server import MAX_TRANSFER_COUNT, CheckoutServer
from settleq.protocol.reads import MAX_PACK_PIECE_BYTES, FetchPack, PackPiece
from tests.support.checkout import get_status, write_files
from tests.support.git import commit_files, run_git

CONTENT = Random(0).randbytes(2 * MAX_PACK_PIECE_BYTES)


def test_pack_has_only_objects_of_accepted_revision(harness, root):
    secret_commit = commit_files(harness.repository, {"secret": "s"})
    harness.workspace.write("new.txt", "n")
    harness.update(root)
    objects = run_git(root, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
    assert secret_commit not in objects
    assert run_git(harness.repository, "rev-parse", "main:secret") not in objects

    def count_objects(**fields):
        request = FetchPack(id=uuid4().hex, transfer=uuid4().hex, **fields)
        return int.from_bytes(harness.workspace.request_read(request, PackPiece, None).data[8:12])

    first_head = harness.client.head(harness.workspace.name, 1)
    forged_head = replace(first_head, tree=run_git(harness.repository, "rev-parse", "main^{tree}"))
    assert [count_objects(have=have) for have in (None, first_head, forged_head)] == [8, 3, 8]
    with pytest.raises(NoEffectError, match="unknown_revision"):
        count_objects(revision=3)


def test_checkout_survives_lost_piece_flush_and_owner_restart(harness, root, monkeypatch):
    write_files(root, {"large.bin": CONTENT})
    harness.submit(root)
    redis, request_read, offsets = harness.deployment.redis, harness.workspace.request_read, []

    def request_with_faults(request, *arguments):
        if isinstance(request, FetchPack) and request.offset:
            offsets.append(request.offset)
            if len(offsets) == 1:
                request_read(request, *arguments)
                redis.flushall()
            elif len(offsets) == 2:
                harness.owner.kill()
                harness.owner.wait()
                harness.start_owner()
        return request_read(request, *arguments)

    monkeypatch.setattr(harness.workspace, "request_read", request_with_faults)
    other = harness.create_checkout("other")
    assert ((other / "large.bin").read_bytes() == CONTENT, get_status(other)) == (True, [])
    assert len(offsets) >= 4
    assert len(list(other.glob(".git/**/*.pack"))) == 1


def test_server_bounds_transfers_and_ends_idle_ones(harness):
    commit = commit_files(harness.repository, {"large.bin": CONTENT})
    head, responses = replace(remote.fetch_head(harness.workspace), commit=commit), SimpleQueue()
    server = CheckoutServer(
        Repository(harness.repository), lambda _, response: responses.put(response), idle_timeout=0
    )
    requests = [FetchPack(id="r", transfer=str(index)) for index in range(MAX_TRANSFER_COUNT + 1)]

    results = [server.start_transfer(request, head, None) for request in requests]
    assert results == [None] * MAX_TRANSFER_COUNT + [PackPiece(b"")]
    assert max(len(responses.get().data) for _ in requests[1:]) <= MAX_PACK_PIECE_BYTES
    server.end_idle_transfers()
    assert not any(map(server.is_started, requests))
    server.close()
