"""An owner's subscription to the wake-ups of its workspace."""

from settleq.broker.connection import connect_redis, translate_redis_errors
from settleq.broker.connection_pool import RawConnection, Subscription
from settleq.broker.keys import RedisKeys
from settleq.broker.producer import parse_wake_up
from settleq.internal.deadline import Deadline
from settleq.protocol.values import OperationId, WorkspaceId

_DRAIN_TIMEOUT_SECONDS = 0.1
"""The extra time for reading buffered wake-ups. It is bounded so that a flood ends the wait too."""


class WakeUpSubscriber:
    """The wake-ups of one workspace, on a connection that belongs to one thread.

    A wake-up is only a hint: it can be lost, so the caller must also poll the ledger. Every method
    but `close` raises `UnavailableError` if Redis fails.
    """

    def __init__(self, redis_url: str, queue: str, workspace_id: WorkspaceId) -> None:
        redis = connect_redis(redis_url)
        self._connection = RawConnection(redis)
        channel = RedisKeys.from_client(redis, queue).format_wake_up_channel(workspace_id)
        self._subscription = Subscription(self._connection, channel)
        self._is_subscribed = False

    def subscribe(self) -> None:
        """Subscribe to the channel, unless the subscription is still active."""
        if not (self._is_subscribed and self._connection.is_open):
            with translate_redis_errors():
                self._subscription.start()
            self._is_subscribed = True

    def unsubscribe(self) -> None:
        """Stop receiving wake-ups until the next `subscribe`."""
        if self._is_subscribed:
            self._is_subscribed = False
            with translate_redis_errors():
                self._subscription.stop()

    def wait_for_holder(self, timeout: float, ignored_id: OperationId | None) -> OperationId | None:
        """Wait up to `timeout` seconds for wake-ups, and return the holder that the latest names.

        Wake-ups about the operation `ignored_id` are skipped. None means that the caller must poll
        the ledger: the wait timed out, the latest wake-up is no grant, or nothing is subscribed.
        """
        holder_id, deadline = None, Deadline(timeout + _DRAIN_TIMEOUT_SECONDS)
        with translate_redis_errors():
            while (
                self._is_subscribed
                and not deadline.is_expired
                and (message := self._subscription.receive_message(timeout)) is not None
            ):
                wake_up = parse_wake_up(message)
                if wake_up and wake_up.operation != ignored_id:
                    holder_id = wake_up.operation if wake_up.status == "admitted" else None
                    timeout = 0  # Read what is already buffered, but do not block again.
        return holder_id

    def close(self) -> None:
        self._connection.close()
