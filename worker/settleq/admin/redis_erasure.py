"""Removing from Redis the content that the ledger has erased or purged.

It compares each job with the ledger and keeps no state, so any later run finishes an earlier one.
"""

import os
from collections.abc import Sequence
from typing import Literal

from settleq.broker import erasure, persistence
from settleq.broker.connection import connect_redis, suppress_redis_errors
from settleq.broker.erasure import StoredJob
from settleq.broker.keys import RedisKeys
from settleq.core.subjects import get_command_subject
from settleq.ledger.backends.base import Database as Database
from settleq.ledger.backends.sqlite import SqliteDatabase
from settleq.ledger.dead_letters import find_deleted_ids
from settleq.ledger.erasure import find_erased_subjects
from settleq.ledger.reader import SubjectKey
from settleq.protocol.commands import Admit, Settle, Store, UploadChunk
from settleq.protocol.errors import SettleqError
from settleq.protocol.replies import Chunk, OperationReply, Rejected, Settled
from settleq.protocol.values import WorkspaceId
from settleq.settings import Settings

type RedisLocation = Literal["configured", "local_stack", "unknown"]


def locate_redis(settings: Settings, database: Database) -> RedisLocation:
    """Return how `settings` identify the Redis server that is deployed with `database`.

    The default URL is the local stack's, whose server holds nothing of any other ledger.
    """
    home = settings.home
    is_default_url = settings.redis_url == home.redis_url
    is_local_ledger = isinstance(database, SqliteDatabase) and database.path.parent == home.path
    if is_default_url and is_local_ledger and any(home.path.glob("appendonly*")):
        return "local_stack"
    return "unknown" if is_default_url and not os.environ.get("SETTLEQ_REDIS_URL") else "configured"


def erase_redis_copies(
    settings: Settings, database: Database, timeout: float = persistence.REWRITE_TIMEOUT_SECONDS
) -> None:
    """Delete the keys that hold content which `database` no longer has, and rewrite Redis's files.

    Wait up to `timeout` seconds for the rewrite. Raises `UnavailableError` if Redis or the database
    is unreachable, and `SettleqError` if a copy remains for another reason.
    """
    with connect_redis(settings.redis_url) as redis, erasure.translate_erasure_errors():
        queues = {settings.queue}
        if locate_redis(settings, database) == "local_stack":
            queues |= erasure.fetch_queue_names(redis)  # Its server has no other deployment.
        for keys in map(RedisKeys, queues):
            for jobs in erasure.iter_stored_jobs(redis, keys):
                erasure.delete_jobs(redis, keys, _select_erased_jobs(database, jobs))
            erasure.delete_reads(redis, keys)
        problems = persistence.rewrite_files(redis, timeout)
    if problems:
        raise SettleqError(" ".join(problems))


def _select_erased_jobs(database: Database, jobs: Sequence[StoredJob]) -> list[StoredJob]:
    """Return the `jobs` that hold erased content, or content that cannot be attributed."""
    subject_keys = set(filter(None, map(_find_subject_key, jobs)))
    erased_subjects = find_erased_subjects(database, subject_keys)
    input_keys = set(filter(None, map(_find_input_key, jobs)))
    erased_inputs = find_erased_subjects(database, input_keys, by_input=True)
    dead_letter_ids = set(filter(None, map(_find_dead_letter_id, jobs)))
    deleted_dead_letter_ids = find_deleted_ids(database, dead_letter_ids)

    def is_erased(job: StoredJob) -> bool:
        if not job.is_finished:
            command = job.request and job.request.command
            has_content = isinstance(command, Admit | Store | UploadChunk | Settle)
            return has_content and _find_subject_key(job) in erased_subjects
        return (
            _find_subject_key(job) in erased_subjects
            or _find_input_key(job) in erased_inputs
            or _find_dead_letter_id(job) in deleted_dead_letter_ids
            # A chunk may have been erased without a fact. Its producer sends the `download` again.
            or isinstance(job.reply, Chunk)
            # Its producer has deleted one of its two keys, and so no longer needs the other.
            or job.reply is None
            or (job.request is None and isinstance(job.reply, Settled))
        )

    return list(filter(is_erased, jobs))


def _find_subject_key(job: StoredJob) -> SubjectKey | None:
    if job.request is None:
        return None
    return job.request.command.workspace, get_command_subject(job.request.command)


def _find_input_key(job: StoredJob) -> SubjectKey | None:
    """Return the operation whose input is in the reply to `job`, such as a `get` of the holder."""
    match job.reply.input if isinstance(job.reply, OperationReply) else None:
        case {"workspace": str(workspace_id), "operation": str(operation_id)}:
            return WorkspaceId(workspace_id), operation_id
    return None


def _find_dead_letter_id(job: StoredJob) -> str | None:
    return job.reply.dead_letter if isinstance(job.reply, Rejected) else None


def is_redis_running(settings: Settings) -> bool:
    """Return whether the Redis server of `settings` responds to PING."""
    with connect_redis(settings.redis_url) as redis, suppress_redis_errors():
        return bool(redis.ping())
    return False
