"""The episodes of a workspace, with their edit counts and freshness."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import batched

from msgspec import Struct, field
from sqlalchemy import Connection, func, literal, select

from settleq.core import facts
from settleq.core.episode_state import get_freshness, get_last_activity
from settleq.core.subjects import build_edits_stream, build_episode_stream, build_transition_subject
from settleq.ledger import tables
from settleq.ledger.backends.base import Database
from settleq.ledger.reader import SqlLedgerReader
from settleq.protocol.episodes import (
    STALE_AFTER_SECONDS,
    Episode,
    EpisodeId,
    Freshness,
    ProviderSession,
)
from settleq.protocol.values import WorkspaceId, to_datetime

_SUBJECTS_PER_QUERY = 256


class EpisodeSummary(Struct, frozen=True):
    """An episode and its activity."""

    episode: Episode
    edit_count: int = field(name="edits")
    """The number of its operations that settled with a new commit."""
    last_activity: datetime = field(name="last_sign_of_life")
    freshness: Freshness


def iter_episodes(
    database: Database, workspace_id: WorkspaceId, stale_after: float = STALE_AFTER_SECONDS
) -> Iterator[EpisodeSummary]:
    """Yield the episodes of `workspace_id`, ordered by id.

    An episode is stale after `stale_after` seconds without activity. Raises `RejectedError` if the
    workspace is unknown.
    """
    with database.begin_read() as (connection, _):
        reader = SqlLedgerReader(connection, database)
        reader.load_workspaces([workspace_id])
        reader.workspaces[workspace_id].validate_exists()
    stream_key = tables.facts.c.thread
    prefix = tables.build_stream_key(workspace_id, build_episode_stream(EpisodeId("")))
    # `~` sorts after every character that an episode id may contain.
    query = select(stream_key).where(stream_key > prefix, stream_key < f"{prefix}~")
    for rows in database.iter_pages(query.group_by(stream_key), stream_key):
        episode_ids = [EpisodeId(row.thread.removeprefix(prefix)) for row in rows]
        yield from _load_summaries(database, workspace_id, episode_ids, stale_after)


def find_transitioned_episode_id(
    database: Database,
    workspace_id: WorkspaceId,
    episode_ids: Iterable[EpisodeId],
    session: ProviderSession,
    transition_id: str,
) -> EpisodeId | None:
    """Return the one of `episode_ids` that recorded `transition_id` while it had `session`.

    Its labels may have changed since. Other sessions can use the same `transition_id`.
    """
    subjects = {build_transition_subject(key, transition_id): key for key in episode_ids}
    with database.begin_read() as (connection, _):
        for subject_batch in batched(subjects, _SUBJECTS_PER_QUERY, strict=False):
            query = select(*tables.facts.c["subject", "position"]).where(
                tables.facts.c.subject.in_(subject_batch),
                tables.facts.c.workspace == tables.cast_subject_index_key(literal(workspace_id)),
            )
            for subject, position in connection.execute(query).all():
                episode = _find_episode_at(connection, workspace_id, subjects[subject], position)
                if episode and episode.labels.session == session:
                    return episode.id
    return None


def _find_episode_at(
    connection: Connection, workspace_id: WorkspaceId, episode_id: EpisodeId, position: int
) -> Episode | None:
    """Return `episode_id` as it was after the fact at `position`, if it had been opened."""
    stream_key = tables.build_stream_key(workspace_id, build_episode_stream(episode_id))
    query = (
        select(*tables.facts.c["id", "body"])
        .where(tables.facts.c.thread == stream_key, tables.facts.c.position <= position)
        .order_by(tables.facts.c.position.desc())
        .limit(1)
    )
    row = connection.execute(query).first()
    return facts.get_episode(facts.decode_fact(*row)) if row else None


def _load_summaries(
    database: Database, workspace_id: WorkspaceId, episode_ids: list[EpisodeId], stale_after: float
) -> Iterator[EpisodeSummary]:
    edit_stream_keys = {
        episode_id: tables.build_stream_key(workspace_id, build_edits_stream(episode_id))
        for episode_id in episode_ids
    }
    stream_key = tables.facts.c.thread
    count_query = (
        select(stream_key, func.count())
        .where(stream_key.in_(edit_stream_keys.values()))
        .group_by(stream_key)
    )
    with database.begin_read() as (connection, clock):
        reader = SqlLedgerReader(connection, database)
        reader.prefetch_streams(
            (workspace_id, stream)
            for episode_id in episode_ids
            for stream in (build_episode_stream(episode_id), build_edits_stream(episode_id))
        )
        edit_counts = {row[0]: row[1] for row in connection.execute(count_query)}
        now = clock()
    for episode_id in episode_ids:
        last_transition = reader.find_latest_fact(workspace_id, build_episode_stream(episode_id))
        last_edit = reader.find_latest_fact(workspace_id, build_edits_stream(episode_id))
        if (episode := facts.get_episode(last_transition)) is not None:
            last_edit_time = last_edit.recorded_at if last_edit else None
            yield EpisodeSummary(
                episode,
                edit_counts.get(edit_stream_keys[episode_id], 0),
                to_datetime(get_last_activity(episode, last_edit_time)),
                get_freshness(episode, last_edit_time, now, stale_after),
            )
