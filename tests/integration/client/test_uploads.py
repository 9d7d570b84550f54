"""Uploads and downloads through Redis and a worker."""

import asyncio
import random
from hashlib import sha256

import pytest

from settleq import AsyncClient
from settleq.broker.consumer import DOWNLOAD_TTL_SECONDS
from settleq.broker.transport import run_sync
from settleq.client.uploads import compute_upload, iter_upload, send_upload
from settleq.protocol.errors import ArgumentError, RefusedError, RejectedError, WorkspaceError
from settleq.protocol.uploads import MAX_CHUNK_BYTES, MAX_CHUNK_COUNT
from tests.support.commands import build_cancel, build_download, build_open, build_upload
from tests.support.poll_intervals import shorten_client_poll_intervals
from tests.support.rq_jobs import enqueue_commands, wait_for_reply

pytestmark = pytest.mark.parametrize("dialect", ["sqlite"])

CONTENT = random.Random(1).randbytes(5 * MAX_CHUNK_BYTES + 7)


@pytest.fixture
def client(deployment):
    deployment.ledger.send(build_open())
    deployment.start_worker()
    with deployment.create_client() as client:
        yield client


def upload_pieces(client, pieces, operation_id="o", workspace_id="w", **options):
    return run_sync(send_upload(client.session, workspace_id, operation_id, pieces, 30, **options))


def test_send_upload_round_trips_and_leaves_no_job(client, deployment):
    sizes = []
    upload = upload_pieces(client, [CONTENT[:5], b"", CONTENT[5:]], on_progress=sizes.append)
    assert sizes == [MAX_CHUNK_BYTES] * 5 + [7]
    assert upload.chunks[-1] == sha256(CONTENT[-7:]).hexdigest()
    assert upload == compute_upload([CONTENT[:MAX_CHUNK_BYTES], CONTENT[MAX_CHUNK_BYTES:]])
    assert b"".join(iter_upload(client, "w", "o", upload)) == CONTENT
    assert [*deployment.redis.keys(f"rq:{kind}:*") for kind in ("job", "results", "finished")] == []


def test_send_upload_runs_in_an_event_loop(client):
    async def upload_content():
        async with AsyncClient(client.redis_url) as async_client:
            return await send_upload(async_client.session, "w", "o", [b"a", b"b"], 30)

    assert list(iter_upload(client, "w", "o", asyncio.run(upload_content()))) == [b"ab"]


def test_send_upload_resends_chunks_when_redis_is_flushed(client, deployment, monkeypatch):
    shorten_client_poll_intervals(monkeypatch.setattr)

    def iter_pieces():
        yield CONTENT[: 2 * MAX_CHUNK_BYTES]
        deployment.redis.flushall()
        yield b"end"

    upload = upload_pieces(client, iter_pieces())
    assert sum(map(len, iter_upload(client, "w", "o", upload))) == 2 * MAX_CHUNK_BYTES + 3


def test_send_upload_raises_when_it_cannot_be_admitted(client, deployment, monkeypatch):
    deployment.ledger.send(build_cancel("cancelled"))
    with pytest.raises(RefusedError, match="cancelled"):
        upload_pieces(client, [b"a"], "cancelled")
    with pytest.raises(RejectedError, match="operation"):
        upload_pieces(client, [b"a"], "not an id")
    with pytest.raises(ArgumentError, match="no bytes"):
        upload_pieces(client, [b""])
    assert deployment.ledger.list_dead_letters() == []
    with pytest.raises(RejectedError, match="unknown_workspace"):
        upload_pieces(client, [b"a"], workspace_id="unopened")
    monkeypatch.setattr("settleq.client.uploads.MAX_CHUNK_BYTES", 1)
    with pytest.raises(RejectedError, match="too_large"):
        compute_upload([bytes(MAX_CHUNK_COUNT + 1)])


def test_iter_upload_raises_when_a_chunk_is_missing_or_altered(client, deployment):
    upload = upload_pieces(client, [b"content"])
    with pytest.raises(WorkspaceError, match=r"evidence_unavailable.*missing"):
        list(iter_upload(client, "w", "other", upload))
    deployment.ledger.execute_sql("UPDATE chunks SET body = :body", body=b"altered")
    with pytest.raises(WorkspaceError, match=r"evidence_unavailable.*digest"):
        list(iter_upload(client, "w", "o", upload))


def test_worker_frees_chunk_jobs_when_producer_never_deletes_them(client, deployment):
    redis, chunk = deployment.redis, CONTENT[:100_000]
    commands = (
        build_upload("o", chunk),
        build_upload("o", chunk, "unopened"),
        build_download("o", chunk),
    )
    job_ids = enqueue_commands(redis, *commands)
    statuses = [wait_for_reply(redis, job_id)["status"] for job_id in job_ids]
    assert statuses == ["uploaded", "rejected", "chunk"]
    for job_id in job_ids:
        assert redis.hstrlen(f"rq:job:{job_id}", "data") < 1000
    assert 0 < redis.ttl(f"rq:results:{job_ids[-1]}") <= DOWNLOAD_TTL_SECONDS
