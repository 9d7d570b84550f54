"""Finding and deleting the Redis keys that hold a queue's content.

Every function raises `RedisError` if Redis fails.
"""

from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from typing import Any, cast

import msgspec
from msgspec import Struct
from redis import Redis, ResponseError

from settleq.broker import job_codec
from settleq.broker.connection import translate_redis_errors
from settleq.broker.keys import QUEUES_KEY, RedisKeys
from settleq.internal.batching import iter_batches
from settleq.protocol.decoding import decode_command
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import SettleqError
from settleq.protocol.replies import Reply

_SCAN_COUNT = 1000
_JOB_BATCH_SIZE = 64
"""Small, because the size of a reply is unknown until it is read."""

_decode_reply = msgspec.json.Decoder(Reply).decode


class StoredJob(Struct, frozen=True):
    """The keys of one delivery. A producer may have deleted either its hash or its reply."""

    id: str
    request: ValidatedCommand | None
    """None if the hash is missing or holds no valid command."""
    reply: Reply | None
    is_finished: bool
    """Whether a worker has replied, so that the job is neither queued nor leased."""


@contextmanager
def translate_erasure_errors() -> Iterator[None]:
    """Raise `SettleqError` if Redis refuses a command, and `UnavailableError` in an outage."""
    with translate_redis_errors():
        try:
            yield
        except ResponseError as error:
            raise SettleqError(
                f"Redis refused a command ({str(error).rstrip('. ')}). Use the primary's URL, with"
                " a user that may run SCAN, DEL and INFO."
            ) from None


def fetch_queue_names(redis: Redis) -> set[str]:
    """Return the name of each queue that a producer or a worker has used."""
    prefix = RedisKeys("").queue_key
    queue_keys = cast(set[bytes], redis.smembers(QUEUES_KEY))
    return {key.decode(errors="replace").removeprefix(prefix) for key in queue_keys}


def iter_stored_jobs(redis: Redis, keys: RedisKeys) -> Iterator[list[StoredJob]]:
    """Yield the jobs of the queue of `keys` in batches of bounded size."""
    job_ids = {
        job_id
        for prefix in (keys.format_job_key(""), keys.format_results_key(""))
        for job_id in _scan_suffixes(redis, prefix)
    }
    for page in batched(job_ids, _SCAN_COUNT, strict=False):
        with redis.pipeline(transaction=False) as pipeline:
            for job_id in page:
                pipeline.hget(_encode_key(keys.format_job_key(job_id)), "origin")
                pipeline.hstrlen(_encode_key(keys.format_job_key(job_id)), "data")
            responses = _execute_ignoring_wrong_types(pipeline)
        sizes = {
            job_id: size or 0
            for job_id, origin, size in zip(page, responses[::2], responses[1::2], strict=True)
            if origin in (None, keys.queue_name.encode())
        }
        for batch in iter_batches(sizes, sizes.__getitem__, _JOB_BATCH_SIZE):
            yield _fetch_jobs(redis, keys, batch)


def delete_jobs(redis: Redis, keys: RedisKeys, jobs: Sequence[StoredJob]) -> None:
    """Delete the hashes and the replies of `jobs`, and their entries in the queue."""
    with redis.pipeline(transaction=False) as pipeline:
        for job in jobs:
            if job.is_finished:
                pipeline.zrem(keys.finished_key, _encode_key(job.id))
            else:
                pipeline.lrem(keys.queue_key, 0, cast(str, _encode_key(job.id)))
            job_keys = keys.format_job_key(job.id), keys.format_results_key(job.id)
            pipeline.delete(*map(_encode_key, job_keys))
        _execute_ignoring_wrong_types(pipeline)


def delete_reads(redis: Redis, keys: RedisKeys) -> None:
    """Delete every read request and response. A client that still waits sends its request again."""
    for prefix in (keys.format_read_requests_key(""), keys.format_read_response_key("")):
        for suffixes in batched(_scan_suffixes(redis, prefix), _SCAN_COUNT, strict=False):
            redis.delete(*(_encode_key(prefix + suffix) for suffix in suffixes))


def _scan_suffixes(redis: Redis, prefix: str) -> Iterator[str]:
    """Yield the remainder of each key that starts with `prefix`.

    SCAN also deletes the expired keys that it matches, which a rewrite would otherwise persist.
    """
    pattern = "".join(f"\\{character}" for character in prefix) + "*"
    for key in redis.scan_iter(match=pattern, count=_SCAN_COUNT):
        yield key.decode(errors="surrogateescape").removeprefix(prefix)


def _encode_key(key: str) -> bytes:
    return key.encode(errors="surrogateescape")  # A producer's job id may be any bytes.


def _fetch_jobs(redis: Redis, keys: RedisKeys, job_ids: Sequence[str]) -> list[StoredJob]:
    with redis.pipeline(transaction=False) as pipeline:
        for job_id in job_ids:
            pipeline.hmget(_encode_key(keys.format_job_key(job_id)), ["data", "status"])
            pipeline.xrevrange(_encode_key(keys.format_results_key(job_id)), count=1)
        responses = _execute_ignoring_wrong_types(pipeline)
    jobs = []
    for job_id, fields, entries in zip(job_ids, responses[::2], responses[1::2], strict=True):
        data, status = fields or (None, None)
        reply = _parse_reply(entries[0][1]) if entries else None
        if data is None and reply is None:
            continue  # It was deleted since the scan, or belongs to another application.
        text = job_codec.decode_job(data or b"")
        delivery = decode_command(text) if isinstance(text, bytes) else text
        request = delivery if isinstance(delivery, ValidatedCommand) else None
        jobs.append(StoredJob(job_id, request, reply, status == b"finished" or data is None))
    return jobs


def _parse_reply(fields: dict[bytes, bytes]) -> Reply | None:
    with suppress(KeyError, ValueError, RecursionError, msgspec.DecodeError):
        reply: Reply = _decode_reply(b64decode(fields[b"return_value"]))
        return reply
    return None


def _execute_ignoring_wrong_types(pipeline: Any) -> list[Any]:
    """Return the responses of `pipeline`, with None for each key that has an unexpected type."""
    responses = pipeline.execute(raise_on_error=False)
    for index, response in enumerate(responses):
        if isinstance(response, ResponseError):
            if not str(response).startswith("WRONGTYPE"):
                raise response
            responses[index] = None
    return list(responses)
