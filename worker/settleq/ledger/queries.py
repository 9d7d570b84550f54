"""The queries that decisions need. Most look up the keys of a whole batch in one statement.

Each of those is an outer join from the keys and matches exactly one index, which leaves the query
planner no other choice.
"""

from collections.abc import Callable
from typing import Any

from sqlalchemy import (
    ColumnElement,
    FromClause,
    Select,
    Table,
    and_,
    bindparam,
    literal_column,
    select,
)

from settleq.ledger.tables import (
    artifacts,
    bindings,
    cast_subject_index_key,
    chunk_bindings,
    chunks,
    dead_letters,
    facts,
    heads,
    lines,
    reservations,
    uploads,
    workspaces,
)

MAX_SWEEP_WAITER_COUNT = 256
"""The row limit of each query that finds waiters for one transaction of the sweep."""

_ONE: ColumnElement[int] = literal_column("1")
_ARTIFACT_KEY = ["workspace", "id", "digest"]
_OPERATION_KEY = ["workspace", "operation"]
_CHUNK_KEY = [*_OPERATION_KEY, "digest"]

type KeysTable = tuple[FromClause, list[ColumnElement[str]]]
"""The statement parameter `keys` as a table, and that table's text columns."""


class Queries:
    """The queries for one SQL dialect. `build_keys_table` takes the number of columns in a key."""

    def __init__(self, build_keys_table: Callable[[int], KeysTable]) -> None:
        self._build_keys_table = build_keys_table
        self.workspaces = self._build_workspaces_query()
        self.nodes = self._build_nodes_query()
        self.histories = self._build_histories_query()
        self.streams = self._build_streams_query()
        self.pending_sweep = self._build_pending_sweep_queries()
        self.fact = select(facts.c.id, facts.c.body).where(
            facts.c.workspace == bindparam("workspace_id"),
            facts.c.position == bindparam("position"),
        )
        self.stream_page = (
            select(facts.c.id, facts.c.body)
            .where(facts.c.thread == bindparam("stream_key"), facts.c.position > bindparam("after"))
            .order_by(facts.c.position)
            .limit(bindparam("row_limit"))
        )
        self.episode_waiters = select(lines.c.operation).where(
            lines.c.episode == bindparam("episode_id"),
            lines.c.workspace == bindparam("workspace_id"),
        )
        self.bodies = self._build_lookup(
            artifacts, _ARTIFACT_KEY, artifacts.c.key_id, artifacts.c.body
        )
        self.artifact_presence = self._build_lookup(
            artifacts, _ARTIFACT_KEY, artifacts.c.body.is_not(None)
        )
        self.bindings = self._build_lookup(bindings, _OPERATION_KEY, *list(bindings.c)[2:])
        self.chunk_sizes = self._build_lookup(chunks, _CHUNK_KEY, chunks.c.size)
        self.chunk_bodies = self._build_lookup(chunks, _CHUNK_KEY, chunks.c.key_id, chunks.c.body)
        self.chunk_bindings = self._build_lookup(chunk_bindings, _CHUNK_KEY)
        self.any_chunk = self._build_any_chunk_query()
        self.expired_upload = (
            select(uploads.c.workspace, uploads.c.operation)
            .where(uploads.c.expires_at < bindparam("now"))
            .order_by(uploads.c.expires_at)
            .limit(_ONE)
        )

    def _build_workspaces_query(self) -> Any:
        """Select each workspace's latest fact, whether it has dead letters, and its projections."""
        keys, (workspace_id,) = self._build_keys_table(1)
        any_waiter = select(_ONE).select_from(lines).where(lines.c.workspace == workspace_id)
        any_dead_letter = (
            select(_ONE)
            .select_from(dead_letters)
            .where(dead_letters.c.workspace == workspace_id, dead_letters.c.resolved_at.is_(None))
        )
        source = keys
        for table in (workspaces, heads, reservations):
            source = source.outerjoin(table, table.c.workspace == workspace_id)
        return select(
            workspace_id,
            *_select_latest_fact(facts.c.workspace == workspace_id, keys),
            any_dead_letter.limit(_ONE).correlate(keys).scalar_subquery(),
            workspaces.c.position,
            reservations.c.operation,
            any_waiter.limit(_ONE).correlate(keys).scalar_subquery(),
            *list(heads.c)[1:],
        ).select_from(source)

    def _build_nodes_query(self) -> Select[Any]:
        """Select each waiter's wait queue node, with the previous and the next node."""
        keys, key_columns = self._build_keys_table(2)
        previous_node, next_node = lines.alias(), lines.alias()
        source = keys.outerjoin(lines, _match_columns(lines, _OPERATION_KEY, key_columns))
        for node, link in ((previous_node, lines.c.ahead), (next_node, lines.c.behind)):
            is_linked = _match_columns(node, _OPERATION_KEY, [lines.c.workspace, link])
            source = source.outerjoin(node, is_linked)
        return select(lines, previous_node, next_node).select_from(source)

    def _build_histories_query(self) -> Select[Any]:
        """Select each subject's facts."""
        key_names = ["workspace", "subject"]
        keys, (workspace_id, subject) = self._build_keys_table(2)
        key_columns = [cast_subject_index_key(workspace_id), subject]
        source = keys.outerjoin(facts, _match_columns(facts, key_names, key_columns))
        return select(*facts.c[(*key_names, "position", "id", "body")]).select_from(source)

    def _build_streams_query(self) -> Any:
        """Select each stream's latest fact."""
        keys, (stream_key,) = self._build_keys_table(1)
        latest_fact = _select_latest_fact(facts.c.thread == stream_key, keys)
        return select(stream_key, *latest_fact).select_from(keys)

    def _build_any_chunk_query(self) -> Any:
        """Select each operation, with the digest of one of its chunks or else null."""
        keys, key_columns = self._build_keys_table(2)
        digests = select(chunks.c.digest).where(_match_columns(chunks, _OPERATION_KEY, key_columns))
        any_digest = digests.limit(_ONE).correlate(keys).scalar_subquery()
        return select(*key_columns, any_digest).select_from(keys)

    def _build_pending_sweep_queries(self) -> list[Select[Any]]:
        """Select expired waiters, and first waiters with no holder, except in the `keys`."""
        keys, (excluded_id,) = self._build_keys_table(1)
        waiters = (
            select(lines.c.workspace, lines.c.operation)
            .where(lines.c.workspace.not_in(select(excluded_id).select_from(keys)))
            .limit(literal_column(str(MAX_SWEEP_WAITER_COUNT)))
        )
        holder = select(reservations.c.operation).where(
            reservations.c.workspace == lines.c.workspace
        )
        return [
            waiters.where(lines.c.deadline < bindparam("now")).order_by(lines.c.deadline),
            waiters.where(lines.c.ahead.is_(None), holder.scalar_subquery().is_(None)),
        ]

    def _build_lookup(
        self, table: Table, key_names: list[str], *columns: ColumnElement[Any]
    ) -> Select[Any]:
        """Select `key_names` and `columns` of each key's row in `table`, or else nulls."""
        keys, key_columns = self._build_keys_table(len(key_names))
        source = keys.outerjoin(table, _match_columns(table, key_names, key_columns))
        return select(*(table.c[name] for name in key_names), *columns).select_from(source)


def _select_latest_fact(
    condition: ColumnElement[bool], keys: FromClause
) -> list[ColumnElement[Any]]:
    """Return subqueries for the id and the body of the latest fact that meets `condition`.

    A join that was planned while the table was empty would scan it.
    """
    query = select(facts).where(condition).order_by(facts.c.position.desc())
    query = query.limit(_ONE).correlate(keys)
    return [query.with_only_columns(column).scalar_subquery() for column in facts.c["id", "body"]]


def _match_columns(
    table: FromClause, names: list[str], values: list[ColumnElement[Any]]
) -> ColumnElement[bool]:
    return and_(*(table.c[name] == value for name, value in zip(names, values, strict=True)))
