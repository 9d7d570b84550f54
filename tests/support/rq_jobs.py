"""Raw access to the queue, written from the protocol page and with none of the product's code."""

import json
from base64 import b64decode
from uuid import uuid4

from tests.support.waiting import wait_until

QUEUE_KEY = "rq:queue:settleq"
LEASES_KEY = "settleq:leases"


def encode_job(command):
    """Return the job data for `command`, which is either text or a value to encode as JSON."""
    text = command if isinstance(command, str) else json.dumps(command)
    return json.dumps(["settleq.apply", None, [text], {}]).encode()


def enqueue_commands(redis, *commands):
    """Enqueue `commands` in one transaction, and return their job ids."""
    job_ids = [uuid4().hex for _ in commands]
    with redis.pipeline() as pipeline:
        for job_id, command in zip(job_ids, commands, strict=True):
            fields = {"data": encode_job(command), "origin": "settleq"}
            pipeline.hset(f"rq:job:{job_id}", mapping=fields)
        pipeline.rpush(QUEUE_KEY, *job_ids).execute()
    return job_ids


def wait_for_reply(redis, job_id):
    """Return the reply to `job_id`, and fail if there is more than one."""
    key = b"rq:results:" + (job_id.encode() if isinstance(job_id, str) else job_id)
    ((_, fields),) = wait_until(lambda: redis.type(key) == b"stream" and redis.xrange(key))
    return json.loads(b64decode(fields[b"return_value"]))


def wait_for_statuses(redis, job_ids):
    """Return the `status` of the reply to each of `job_ids`."""
    return [wait_for_reply(redis, job_id)["status"] for job_id in job_ids]


def list_queued_jobs(redis):
    """Return the ids of the jobs that are queued and not leased, oldest first."""
    return [job_id.decode() for job_id in redis.lrange(QUEUE_KEY, 0, -1)]


def get_crash_count(redis, job_id):
    """Return the number of worker crashes that are attributed to `job_id`."""
    return int(redis.hget(f"rq:job:{job_id}", "settleq_deaths") or 0)
