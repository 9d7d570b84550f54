"""Leases on a real Redis. A lease with a TTL of 0 has expired by the next call."""

import zlib
from datetime import timedelta

import pytest
import rq

from settleq.broker.consumer import Consumer
from settleq.broker.job_codec import MAX_DATA_BYTES, MAX_POISON_BYTES
from settleq.internal.batching import MAX_BATCH_BYTES
from settleq.protocol.deliveries import DEAD_LETTER_PREFIX_BYTES, MAX_BATCH_SIZE
from settleq.protocol.replies import DeliveryResult, Unknown
from tests.support.rq_jobs import (
    LEASES_KEY,
    QUEUE_KEY,
    encode_job,
    enqueue_commands,
    get_crash_count,
    list_queued_jobs,
    wait_for_reply,
)
from tests.support.waiting import wait_until

FINISHED_KEY = "rq:finished:settleq"
RESULT = DeliveryResult(Unknown(adopted=False))


@pytest.fixture
def redis(redis_server):
    return redis_server.client


def create_consumer(redis, worker_name="first", lease_ttl=600, **options):
    return Consumer(redis, "settleq", worker_name, lease_ttl, **options)


def list_commands(batch):
    return [job.decode_command_text().decode() for job in batch.jobs]


def test_claim_leases_disjoint_jobs_in_order(redis):
    enqueue_commands(redis, *"abcde")
    assert list_commands(create_consumer(redis).claim_jobs(2)) == ["a", "b"]
    batch = create_consumer(redis, "second").claim_jobs(9)
    assert (list_commands(batch), batch.other_lease_count) == (["c", "d", "e"], 1)


def test_claim_limits_batch_bytes(redis):
    enqueue_commands(redis, *["x" * (MAX_BATCH_BYTES // 2)] * 3)
    assert len(create_consumer(redis).claim_jobs(9).jobs) == 2


def test_consumer_claims_and_replies_to_maximum_batch(redis):
    enqueue_commands(redis, *["x"] * MAX_BATCH_SIZE)
    consumer = create_consumer(redis)
    assert consumer.send_replies([RESULT] * len(consumer.claim_jobs(MAX_BATCH_SIZE).jobs))
    assert redis.zcard(FINISHED_KEY) == MAX_BATCH_SIZE


def test_claim_fetches_only_prefix_of_oversized_data(redis):
    (job_id,) = enqueue_commands(redis, "x")
    redis.hset(f"rq:job:{job_id}", "data", bytes(MAX_DATA_BYTES + 1))
    rejection = create_consumer(redis).claim_jobs(1).jobs[0].data
    assert (rejection.code, rejection.size) == ("too_large", MAX_DATA_BYTES + 1)
    assert len(rejection.text) == DEAD_LETTER_PREFIX_BYTES


def test_send_replies_succeeds_only_for_lease_holder(redis):
    (job_id,) = enqueue_commands(redis, "a")
    expired, holder = create_consumer(redis, "expired", 0), create_consumer(redis, "holder")
    expired.claim_jobs(1)
    holder.claim_jobs(1)
    expired.renew_lease()
    assert not expired.send_replies([DeliveryResult(Unknown(adopted=True))])
    assert holder.send_replies([RESULT])
    assert wait_for_reply(redis, job_id) == {"status": "unknown", "adopted": False}
    assert not redis.exists(LEASES_KEY)


def test_renew_lease_prevents_takeover(redis):
    enqueue_commands(redis, "a")
    create_consumer(redis, lease_ttl=0).claim_jobs(1)
    create_consumer(redis).renew_lease()
    assert create_consumer(redis, "second").claim_jobs(1).jobs == []


def test_release_lease_requeues_remaining_jobs_at_front(redis):
    job_ids = enqueue_commands(redis, *"abcd")
    consumer = create_consumer(redis)
    consumer.claim_jobs(3)
    consumer.send_replies([RESULT])
    consumer.release_lease()
    assert list_queued_jobs(redis) == job_ids[1:]
    assert list_commands(consumer.claim_jobs(9)) == ["b", "c", "d"]


def test_claim_returns_same_jobs_when_response_was_lost(redis):
    enqueue_commands(redis, *"ab")
    consumer = create_consumer(redis)
    assert list_commands(consumer.claim_jobs(9)) == ["a", "b"]
    assert list_commands(consumer.claim_jobs(9)) == ["a", "b"]


def test_expired_lease_isolates_jobs_and_counts_only_isolated_crashes(redis):
    enqueue_commands(redis, *"abcd")
    create_consumer(redis, "batch", 0).claim_jobs(2)
    for crash_count in range(3):
        (job,) = create_consumer(redis, f"isolated-{crash_count}", 0).claim_jobs(9).jobs
        assert (job.data, job.crash_count) == (encode_job("a"), crash_count)
    consumer = create_consumer(redis)
    for expected_counts in ([3], [0], [0, 0]):
        assert [job.crash_count for job in consumer.claim_jobs(9).jobs] == expected_counts
        consumer.send_replies([RESULT] * len(expected_counts))


def test_crash_attribution_is_reverted_once_when_worker_reconnects(redis):
    (job_id,) = enqueue_commands(redis, "a")
    disconnected = create_consumer(redis, "disconnected", 0)
    disconnected.claim_jobs(1)
    create_consumer(redis).claim_jobs(1)
    assert get_crash_count(redis, job_id) == 1
    disconnected.renew_lease()
    disconnected.renew_lease()
    assert get_crash_count(redis, job_id) == 0


def test_send_replies_expires_finished_jobs(redis):
    (job_id,) = enqueue_commands(redis, "a")
    redis.zadd(FINISHED_KEY, {"expired-job": 1})
    consumer = create_consumer(redis)
    consumer.claim_jobs(1)
    consumer.send_replies([RESULT])
    assert redis.zrange(FINISHED_KEY, 0, -1) == [job_id.encode()]
    assert [0 < redis.ttl(key) <= 500 for key in redis.scan_iter()] == [True] * 3


def test_blocking_claim_preserves_queue_order(redis):
    job_ids = enqueue_commands(redis, *"abc")
    assert list_commands(create_consumer(redis).claim_jobs(1, timeout=5)) == ["a"]
    assert list_queued_jobs(redis) == job_ids[1:]


def test_expired_lease_requeues_malformed_jobs(redis):
    redis.set("rq:job:string", "x")
    redis.hset("rq:job:no-data", "origin", "settleq")
    redis.hset("rq:job:bad-count", mapping={"data": encode_job("a"), "settleq_deaths": "many"})
    redis.rpush(QUEUE_KEY, "string", "no-data", "bad-count")
    assert len(create_consumer(redis, "crashed", 0).claim_jobs(9).jobs) == 3
    assert len(create_consumer(redis).claim_jobs(9).jobs) == 3


def test_claim_drops_and_counts_ids_whose_job_is_gone(redis, caplog):
    job_ids = enqueue_commands(redis, *"abcde")
    redis.delete(*(f"rq:job:{job_id}" for job_id in job_ids[::2]))
    redis.hset(f"rq:job:{job_ids[1]}", "settleq_deaths", 0)
    consumer = create_consumer(redis)
    for expected_commands in (["b"], ["d"]):
        assert list_commands(consumer.claim_jobs(9)) == expected_commands
        assert consumer.send_replies([RESULT])
    assert (consumer.dropped_job_count, list_queued_jobs(redis)) == (3, [])
    assert set(redis.keys("rq:results:*")) == {f"rq:results:{id}".encode() for id in job_ids[1::2]}
    assert "Dropped 2 queued job id(s)" in caplog.text


@pytest.mark.parametrize("encode", [bytes, zlib.compress], ids=["plain", "compressed"])
@pytest.mark.parametrize(
    ("header", "workspace", "is_retained"),
    [
        ('"v": 1, "workspace": "w", "operation": "a"', "w", True),
        ('"workspace": "w"', "w", False),
        ('"message": "\\", \\"workspace\\": \\"w", "operation": "a"', None, False),
        ('"args": {"workspace": "w", "operation": "a"}', None, False),
    ],
)
def test_poison_job_is_identified_from_prefix(redis, encode, header, workspace, is_retained):
    command = f'{{{header}, "args": {{"content": "{"é" * MAX_POISON_BYTES}"}}}}'
    data = encode(encode_job(command))
    redis.hset("rq:job:a", mapping={"data": data, "settleq_deaths": 3})
    redis.rpush(QUEUE_KEY, "a")
    rejection = create_consumer(redis).claim_jobs(1).jobs[0].decode_command_text()
    assert (rejection.code, rejection.workspace, rejection.size) == ("poison", workspace, len(data))
    assert (bool(rejection.text), rejection.replayable) == (is_retained, False)
    assert command.encode()[:DEAD_LETTER_PREFIX_BYTES].startswith(rejection.text)


def test_claim_enqueues_scheduled_jobs_that_are_due(redis):
    queue = rq.Queue("settleq", connection=redis, serializer="json")
    enqueue_commands(redis, "queued")
    due = queue.enqueue_in(timedelta(0), "settleq.apply", "due")
    queue.enqueue_in(timedelta(0), "settleq.apply", "urgent", at_front=True)
    future = queue.enqueue_in(timedelta(hours=1), "settleq.apply", "future")
    redis.delete(queue.enqueue_in(timedelta(0), "settleq.apply", "expired").key)
    batch = create_consumer(redis).claim_jobs(9)
    assert (list_commands(batch), batch.dropped_count) == (["urgent", "queued", "due"], 1)
    assert queue.scheduled_job_registry.get_job_ids() == [future.id]
    due.refresh()
    assert (due.get_status(), due.enqueued_at >= due.created_at) == ("queued", True)


def test_send_replies_fails_when_snapshot_restores_older_lease(redis):
    first_job_id, _ = enqueue_commands(redis, *"ab")
    consumer = create_consumer(redis)
    consumer.claim_jobs(1)
    snapshot = {key: redis.dump(key) for key in redis.scan_iter()}
    assert consumer.send_replies([RESULT])
    assert list_commands(consumer.claim_jobs(1)) == ["b"]
    redis.flushall()
    for key, value in snapshot.items():
        redis.restore(key, 0, value)
    assert not consumer.send_replies([RESULT])
    assert not redis.exists(f"rq:results:{first_job_id}")


def test_finish_batch_prefetches_when_queue_has_backlog(redis):
    job_ids = enqueue_commands(redis, *"abcde")
    consumer = create_consumer(redis)
    consumer.claim_jobs(2)
    consumer.finish_batch([RESULT] * 2)
    assert list_queued_jobs(redis) == job_ids[4:]
    for expected_commands in (["c", "d"], ["e"]):
        assert list_commands(consumer.claim_jobs(2)) == expected_commands
        consumer.finish_batch([RESULT] * len(expected_commands))
    assert list_commands(consumer.claim_jobs(2)) == []
    assert all(wait_for_reply(redis, job_id) for job_id in job_ids)
    assert not redis.exists(LEASES_KEY)


def test_release_lease_requeues_prefetched_batch_in_order(redis):
    job_ids = enqueue_commands(redis, *"abcde")
    consumer = create_consumer(redis)
    consumer.claim_jobs(2)
    consumer.finish_batch([RESULT] * 2)
    consumer.release_lease()
    assert list_queued_jobs(redis) == job_ids[2:]


def test_finish_batch_neither_prefetches_nor_replies_when_lease_is_lost(redis, caplog):
    job_ids = enqueue_commands(redis, *"abcd")
    expired = create_consumer(redis, "expired", 0)
    expired.claim_jobs(2)
    assert list_commands(create_consumer(redis, "holder").claim_jobs(1)) == ["a"]
    expired.finish_batch([RESULT] * 2)
    expired.release_lease()
    assert list_queued_jobs(redis) == job_ids[1:]
    assert not list(redis.scan_iter("rq:results:*"))
    assert "The lease expired" in caplog.text


def test_prefetch_requeues_expired_leases_and_isolates_their_jobs(redis):
    enqueue_commands(redis, *"abcdef")
    consumer = create_consumer(redis, "first")
    consumer.claim_jobs(2)
    create_consumer(redis, "crashed", 0).claim_jobs(2)
    consumer.finish_batch([RESULT] * 2)
    assert list_commands(consumer.claim_jobs(2)) == ["c"]
    assert redis.llen("settleq:lease:first") == 1


def test_finish_batch_replies_when_script_cache_was_flushed(redis):
    (job_id,) = enqueue_commands(redis, "a")
    consumer = create_consumer(redis)
    consumer.claim_jobs(1)
    redis.script_flush()
    consumer.finish_batch([RESULT])
    assert list_commands(consumer.claim_jobs(1)) == []
    assert wait_for_reply(redis, job_id)


def test_send_replies_reconnects_when_redis_closed_idle_connection(redis):
    *_, last_job_id = enqueue_commands(redis, *"abc")
    consumer = create_consumer(redis, idle_check_interval=0)
    consumer.finish_batch([RESULT] * len(consumer.claim_jobs(2).jobs))
    assert list_commands(consumer.claim_jobs(2)) == ["c"]
    wait_until(lambda: redis.zcard(FINISHED_KEY) == 2)
    assert redis.client_kill_filter(_type="normal", skipme=True)
    assert consumer.send_replies([RESULT])
    assert wait_for_reply(redis, last_job_id)["status"] == "unknown"
