"""The rows that derive from the facts: `workspaces`, `heads`, `reservations` and `lines`.

A transaction writes the difference between an aggregate and its stored state. `verify` and
`rebuild` take the difference from an empty ledger, which is the complete set of rows.
"""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import astuple
from sqlalchemy import Table

from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.facts import WorkspaceState
from settleq.core.wait_queue import WaitQueueNode
from settleq.ledger import tables
from settleq.ledger.backends.base import Row, WriteAction
from settleq.protocol.values import OperationId, WorkspaceId

DERIVED_TABLES = (tables.workspaces, *tables.PROJECTIONS)

type RowsByTable = dict[Table, set[Row]]


def build_projection_changes(
    workspaces: Iterable[WorkspaceAggregate],
    stored_states: Mapping[WorkspaceId, WorkspaceState],
    find_stored_node: Callable[[WorkspaceId, OperationId], WaitQueueNode | None],
) -> dict[tuple[WriteAction, Table], list[Row]]:
    """Return the writes that bring the derived tables up to date with `workspaces`.

    `stored_states` and `find_stored_node` describe what those tables hold. A first opening and a
    first holder are plain inserts, so that the primary key refuses a concurrent second one.
    """
    opened: list[Row] = []
    advanced: list[Row] = []
    heads: list[Row] = []
    reserved: list[Row] = []
    transferred: list[Row] = []
    released: list[Row] = []
    nodes: list[Row] = []
    removed_nodes: list[Row] = []
    for workspace in workspaces:
        if (latest_fact := workspace.latest_fact) is None:
            continue
        workspace_id, state = workspace.id, latest_fact.state
        stored_state = stored_states.get(workspace_id)
        (advanced if stored_state else opened).append((workspace_id, latest_fact.position))
        if stored_state is None or stored_state.head != state.head:
            heads.append((workspace_id, *astuple(state.head)))
        stored_holder = stored_state.holder if stored_state else None
        if state.holder is None and stored_holder:
            released.append((workspace_id,))
        elif state.holder != stored_holder:
            (transferred if stored_holder else reserved).append((workspace_id, state.holder))
        for operation_id, node in workspace.wait_queue.changes.items():
            if node == find_stored_node(workspace_id, operation_id):
                continue
            if node is None:
                removed_nodes.append((workspace_id, operation_id))
            else:
                nodes.append((workspace_id, operation_id, *astuple(node)))
    return {
        ("insert", tables.workspaces): opened,
        ("upsert", tables.workspaces): advanced,
        ("upsert", tables.heads): heads,
        ("insert", tables.reservations): reserved,
        ("upsert", tables.reservations): transferred,
        ("delete", tables.reservations): released,
        ("upsert", tables.lines): nodes,
        ("delete", tables.lines): removed_nodes,
    }


def build_projection_rows(workspace: WorkspaceAggregate) -> RowsByTable:
    """Return all derived rows of `workspace`, which must have been replayed from its first fact."""
    rows_by_table: RowsByTable = {table: set() for table in DERIVED_TABLES}
    for (_, table), rows in build_projection_changes([workspace], {}, lambda *_: None).items():
        if rows:
            rows_by_table[table].update(rows)
    return rows_by_table
