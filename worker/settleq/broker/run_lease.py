"""The lease that tells a live run of an operation from a dead one.

The lease is held while either of two things exists:

- A key with a short TTL, which a heartbeat thread renews. It survives a lost connection.
- A subscription, which the kernel keeps open until the process ends. It survives `FLUSHALL`, and a
  transform that holds the GIL and so starves the heartbeat.

A Redis restart can remove both until the next heartbeat. So a caller that has seen the lease held
takes it over only after it has been absent for several heartbeats.

The lease only saves duplicate work. The ledger accepts one settlement whatever happens to it.
"""

import secrets
import threading
from contextlib import suppress
from typing import Literal

from settleq.broker.connection import connect_redis, suppress_redis_errors
from settleq.broker.connection_pool import RawConnection, Subscription
from settleq.broker.keys import load_script
from settleq.broker.producer import Producer
from settleq.broker.transport import run_sync
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import UnavailableError

type _Action = Literal["get", "acquire", "inherit", "renew", "release"]

_SCRIPT = load_script("run_lease")
_HEARTBEATS_PER_TTL = 4


class RunLease:
    """One caller's claim on running `operation_id` in `workspace_id`.

    `producer` must have a blocking transport to `redis_url`.
    """

    heartbeat_interval = 0.5
    """How often the holder renews the lease, in seconds."""

    def __init__(
        self, producer: Producer, redis_url: str, workspace_id: str, operation_id: str
    ) -> None:
        self._producer = producer
        key = producer.keys.format_run_key(workspace_id, operation_id)
        self._key = key.encode(errors="replace").decode()  # The ids are not validated yet.
        self._channel = f"{self._key}{producer.keys.channel_suffix}"
        self._token = secrets.token_hex(16)
        self._ttl_seconds = _HEARTBEATS_PER_TTL * self.heartbeat_interval
        self._connection = RawConnection(connect_redis(redis_url))
        self._subscription = Subscription(self._connection, self._channel)
        self._takeover_deadline: Deadline | None = None
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._release_event = threading.Event()

    def is_held(self) -> bool:
        """Return whether a live run holds the lease. Raises `UnavailableError` if Redis fails."""
        return self._run_script("get") == b"held"

    def try_acquire(self) -> bool:
        """Acquire the lease, and keep it until `close`. Return False if it may be in use.

        Raises `UnavailableError` if Redis fails.
        """
        may_take_over = self._takeover_deadline is None or self._takeover_deadline.is_expired
        try:
            state = self._run_script("acquire" if may_take_over else "inherit")
        except UnavailableError:  # A holder cannot renew the lease either.
            self._takeover_deadline = Deadline(self._ttl_seconds)
            raise
        if state == b"acquired":
            with suppress_redis_errors():
                self._subscription.start()
            self._heartbeat_thread.start()
            return True
        if state == b"held":
            self._takeover_deadline = Deadline(self._ttl_seconds)
        return False

    def close(self) -> None:
        """Release the lease if this object acquired it. During an outage, it expires instead."""
        is_acquired = self._heartbeat_thread.is_alive()
        self._release_event.set()
        if is_acquired:
            self._heartbeat_thread.join()
        self._connection.close()
        if is_acquired:
            with suppress(UnavailableError):
                self._run_script("release")

    def _send_heartbeats(self) -> None:
        while not self._release_event.wait(self.heartbeat_interval):
            with suppress(UnavailableError), suppress_redis_errors():
                self._run_script("renew")
                self._connection.prepare_for_reuse()
                if not self._connection.is_open:
                    self._subscription.start()

    def _run_script(self, action: _Action) -> bytes | None:
        queue, ttl_ms = self._producer.keys.queue_name, int(1000 * self._ttl_seconds)
        command = "EVAL", _SCRIPT, 0, queue, action, self._key, self._channel, self._token, ttl_ms
        state: bytes | None = run_sync(self._producer.transport.execute(command))[0]
        return state
