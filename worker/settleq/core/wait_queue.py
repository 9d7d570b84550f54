"""A workspace's wait queue: a doubly linked list whose ends and length are stored in the facts.

An enqueue or a removal touches at most three nodes, whatever the queue's length. Each link is
stored in both of its nodes, so a missing or altered node is detected before any operation can be
granted out of order.
"""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from settleq.core.facts import WorkspaceState
from settleq.protocol.episodes import EpisodeId
from settleq.protocol.errors import CorruptError
from settleq.protocol.values import OperationId, TimestampMicros


class WaitQueueNode(Struct, frozen=True, gc=False):
    """One waiting operation's node. The field order is the column order of the table `lines`."""

    previous_id: OperationId | None
    next_id: OperationId | None
    deadline: TimestampMicros | None
    episode: EpisodeId | None


class WaitQueue:
    """Uncommitted changes on top of the committed nodes, which `find_committed_node` reads."""

    def __init__(self, find_committed_node: Callable[[OperationId], WaitQueueNode | None]) -> None:
        self._find_committed_node = find_committed_node
        self.changes: dict[OperationId, WaitQueueNode | None] = {}
        """The new or updated nodes, with `None` for each removed node."""

    def validate_node(self, state: WorkspaceState, operation_id: OperationId) -> WaitQueueNode:
        """Return the node of `operation_id`, after checking its links in both directions.

        Raises `CorruptError` if it is missing, or disagrees with an adjacent node or with `state`.
        """
        node = self._get_node(operation_id)
        forward_link = (
            state.first_waiter_id
            if node.previous_id is None
            else self._get_node(node.previous_id).next_id
        )
        backward_link = (
            state.last_waiter_id
            if node.next_id is None
            else self._get_node(node.next_id).previous_id
        )
        if (
            not forward_link == operation_id == backward_link
            or (node.previous_id is None) != (state.first_waiter_id == operation_id)
            or (node.next_id is None) != (state.last_waiter_id == operation_id)
        ):
            raise build_broken_link_error(operation_id)
        return node

    def iter_operation_ids(self, state: WorkspaceState) -> Iterator[OperationId]:
        """Yield the waiters from the front, and raise `CorruptError` if `validate_node` does."""
        operation_id = state.first_waiter_id
        while operation_id is not None:
            next_id = self.validate_node(state, operation_id).next_id
            yield operation_id
            operation_id = next_id

    def enqueue(
        self,
        state: WorkspaceState,
        operation_id: OperationId,
        deadline: TimestampMicros | None,
        episode_id: EpisodeId | None,
    ) -> WorkspaceState:
        """Append `operation_id`, and return `state` with the queue's new ends and length.

        The node carries `deadline` and `episode_id` so that an index can find waiters by either.
        Raises `CorruptError` if the node of `state.last_waiter_id` is missing.
        """
        if state.last_waiter_id is not None:
            self.changes[state.last_waiter_id] = replace(
                self._get_node(state.last_waiter_id), next_id=operation_id
            )
        self.changes[operation_id] = WaitQueueNode(state.last_waiter_id, None, deadline, episode_id)
        first_id = state.first_waiter_id or operation_id
        return replace(
            state,
            first_waiter_id=first_id,
            last_waiter_id=operation_id,
            waiter_count=state.waiter_count + 1,
        )

    def remove(self, state: WorkspaceState, operation_id: OperationId) -> WorkspaceState:
        """Unlink `operation_id`, and return `state` with the queue's new ends and length.

        Raises `CorruptError`, before any change, if `validate_node` does.
        """
        node = self.validate_node(state, operation_id)
        previous_id, next_id = node.previous_id, node.next_id
        if previous_id is not None:
            self.changes[previous_id] = replace(self._get_node(previous_id), next_id=next_id)
        if next_id is not None:
            self.changes[next_id] = replace(self._get_node(next_id), previous_id=previous_id)
        self.changes[operation_id] = None
        return replace(
            state,
            first_waiter_id=next_id if previous_id is None else state.first_waiter_id,
            last_waiter_id=previous_id if next_id is None else state.last_waiter_id,
            waiter_count=state.waiter_count - 1,
        )

    def _get_node(self, operation_id: OperationId) -> WaitQueueNode:
        if operation_id in self.changes:
            node = self.changes[operation_id]
        else:
            node = self._find_committed_node(operation_id)
        if node is None:
            raise CorruptError(f"the wait queue's node for operation {operation_id} is missing")
        return node


def build_broken_link_error(operation_id: OperationId) -> CorruptError:
    """Return the error for a node of `operation_id` whose links are inconsistent."""
    return CorruptError(f"the wait queue has a broken link at operation {operation_id}")
