"""Application of commands in the calling process, with the wake-ups that a worker would publish."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from settleq.broker.connection import connect_redis, suppress_redis_errors
from settleq.broker.consumer import publish_wake_ups
from settleq.protocol.decoding import decode_command
from settleq.protocol.replies import DeliveryResult
from settleq.settings import Settings
from settleq.worker import startup


class InProcessWorker:
    """The validated ledger and the queue that `settings` name.

    The constructor raises `SetupError` for an invalid setting or schema, and `UnavailableError`
    if the database is unreachable.
    """

    def __init__(self, settings: Settings) -> None:
        self.ledger = startup.open_ledger(settings)
        startup.validate_ledger(self.ledger)
        self._redis = connect_redis(settings.redis_url)
        self._queue_name = settings.queue

    def publish_wake_ups(self, results: Iterable[DeliveryResult]) -> None:
        """Publish the wake-ups of `results`. Waiters also poll, so a Redis failure is ignored."""
        changes = [(result.workspace, result.wake_ups) for result in results if result.workspace]
        with suppress_redis_errors():
            publish_wake_ups(self._redis, self._queue_name, changes)


def apply(command: str) -> dict[str, Any]:
    """Apply `command`, which is JSON text, to the ledger that the environment names.

    Return the reply that a worker would send. Raises `TypeError` if `command` is not a string,
    `SetupError` for an invalid setting or schema, and `UnavailableError` in a database outage.
    """
    if not isinstance(command, str):
        raise TypeError(
            f"`command` must be a JSON string, got {type(command).__name__}. Use json.dumps first."
        )
    variables = frozenset(
        (name, os.environ[name]) for name in os.environ if name.startswith("SETTLEQ_")
    )
    worker = _get_cached_worker(os.getpid(), variables)
    results = worker.ledger.apply_batch([decode_command(command.encode(errors="surrogatepass"))])
    worker.publish_wake_ups(results)
    reply: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(results[0].reply))
    return reply


@lru_cache(maxsize=4)
def _get_cached_worker(*_cache_key: object) -> InProcessWorker:
    """Reuse connections between calls, but not across a fork or a change of settings."""
    return InProcessWorker(Settings())
