"""The declared schema. A test checks that the migrations build exactly this."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    ColumnElement,
    ForeignKeyConstraint,
    Index,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    cast,
    column,
    table,
    text,
)

REVISION = "0002"
"""The schema version that this code requires."""

metadata = MetaData()
version_table = table("settleq_version", column("version_num"))
"""Alembic's version table, named so that it cannot collide with another application's."""

_BYTEWISE_TEXT = Text().with_variant(Text(collation="C"), "postgresql")

# On a small table all indexes cost the same, and PostgreSQL caches the plan that it made then. So
# no lookup may match two indexes. Partial indexes differ in their conditions. The two full indexes
# of `facts` differ in the collation of `workspace`: POSIX sorts as C does, but only a key of this
# type matches it.
_SUBJECT_INDEX_TEXT = Text().with_variant(Text(collation="POSIX"), "postgresql")


def cast_subject_index_key(workspace_id: ColumnElement[str]) -> ColumnElement[str]:
    """Cast `workspace_id` to the collation that matches the index `facts_once_per_stage`."""
    return cast(workspace_id, _SUBJECT_INDEX_TEXT)


def build_stream_key(workspace_id: str, stream: str) -> str:
    """Return the value of the column `facts.thread` for `stream` in `workspace_id`.

    Both are in one column, so that no other index of `facts` matches a lookup by stream.
    """
    return f"{workspace_id}/{stream}"


def _define_text(name: str, *, nullable: bool = False) -> Column[Any]:
    return Column(name, _BYTEWISE_TEXT, nullable=nullable)


def _define_integer(name: str, *, nullable: bool = False) -> Column[Any]:
    return Column(name, BigInteger, nullable=nullable, autoincrement=False)


def _define_partial_index(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


# The permanent record. An index that contains an operation's id starts with it. Time-ordered ids
# then keep a batch's new entries on a few pages, in place of one page for each workspace.

store = Table(
    "store",
    metadata,
    _define_integer("singleton"),
    _define_text("id"),
    PrimaryKeyConstraint("singleton", name="store_key"),
    CheckConstraint("singleton = 1", name="store_has_one_row"),
)

checksums = Table(
    "checksums",
    metadata,
    _define_text("migration"),
    _define_text("checksum"),
    PrimaryKeyConstraint("migration", name="checksums_key"),
)

artifact_keys = Table(
    "artifact_keys",
    metadata,
    _define_text("id"),
    _define_text("fingerprint"),
    PrimaryKeyConstraint("id", name="artifact_keys_key"),
)

# Writers lock this row. Its `position` reveals whether the latest facts have been deleted.
workspaces = Table(
    "workspaces",
    metadata,
    _define_text("workspace"),
    _define_integer("position"),
    PrimaryKeyConstraint("workspace", name="workspaces_key"),
    sqlite_with_rowid=False,
)

facts = Table(
    "facts",
    metadata,
    _define_text("workspace"),
    _define_integer("position"),
    _define_text("subject"),
    _define_text("stage"),
    _define_text("thread", nullable=True),
    _define_text("id"),
    Column("body", LargeBinary, nullable=False),
    PrimaryKeyConstraint("workspace", "position", name="facts_key"),
    Index(
        "facts_once_per_stage",
        "subject",
        "workspace",
        "stage",
        unique=True,
        postgresql_ops={"workspace": 'COLLATE "POSIX"'},
    ),
    _define_partial_index("facts_by_thread", "thread", "position", where="thread IS NOT NULL"),
    CheckConstraint("position > 0", name="facts_start_at_one"),
)

artifacts = Table(
    "artifacts",
    metadata,
    _define_text("workspace"),
    _define_text("id"),
    _define_text("digest"),
    _define_text("key_id", nullable=True),
    Column("body", LargeBinary),
    PrimaryKeyConstraint("id", "workspace", "digest", name="artifacts_key"),
)

bindings = Table(
    "bindings",
    metadata,
    _define_text("workspace"),
    _define_text("operation"),
    _define_integer("position"),
    _define_text("input_id"),
    _define_text("input_digest"),
    _define_text("preview_id"),
    _define_text("preview_digest"),
    _define_integer("admitted_at"),
    PrimaryKeyConstraint("operation", "workspace", name="bindings_key"),
    ForeignKeyConstraint(
        ["workspace", "position"], [facts.c.workspace, facts.c.position], name="bindings_admission"
    ),
    *(
        ForeignKeyConstraint(
            ["workspace", f"{part}_id", f"{part}_digest"],
            list(artifacts.c["workspace", "id", "digest"]),
            name=f"bindings_{part}",
        )
        for part in ("input", "preview")
    ),
)

# Uploads. Workers may delete chunks, so that those which no admission names can expire. A binding
# is written with the request that names a chunk, and prevents that. Only an erasure deletes it.

chunks = Table(
    "chunks",
    metadata,
    _define_text("workspace"),
    _define_text("operation"),
    _define_text("digest"),
    _define_integer("size"),
    _define_text("key_id", nullable=True),
    Column("body", LargeBinary, nullable=False),
    PrimaryKeyConstraint("operation", "workspace", "digest", name="chunks_key"),
)

chunk_bindings = Table(
    "chunk_bindings",
    metadata,
    _define_text("workspace"),
    _define_text("operation"),
    _define_text("digest"),
    PrimaryKeyConstraint("operation", "workspace", "digest", name="chunk_bindings_key"),
    ForeignKeyConstraint(
        ["workspace", "operation", "digest"],
        list(chunks.c["workspace", "operation", "digest"]),
        name="chunk_bindings_chunk",
        # With the default action, one statement could delete a chunk and insert another body.
        ondelete="RESTRICT",
    ),
    sqlite_with_rowid=False,
)

# The operations that may have chunks without a binding, and when those expire. The time is not a
# column of `chunks`, because SQLite copies a row's body when any column changes.
uploads = Table(
    "uploads",
    metadata,
    _define_text("workspace"),
    _define_text("operation"),
    _define_integer("expires_at"),
    PrimaryKeyConstraint("operation", "workspace", name="uploads_key"),
    Index("uploads_by_expiry", "expires_at"),
    sqlite_with_rowid=False,
)

# Projections: rows that can be deleted and rebuilt from the facts.

heads = Table(
    "heads",
    metadata,
    _define_text("workspace"),
    _define_integer("epoch"),
    _define_integer("revision"),
    _define_text("event"),
    _define_text("commit_id"),
    _define_text("tree_id"),
    PrimaryKeyConstraint("workspace", name="heads_key"),
    sqlite_with_rowid=False,
)

reservations = Table(
    "reservations",
    metadata,
    _define_text("workspace"),
    _define_text("operation"),
    PrimaryKeyConstraint("workspace", name="reservations_key"),
    sqlite_with_rowid=False,
)

# The wait queues, as doubly linked lists: `ahead` is the previous operation, `behind` the next.
lines = Table(
    "lines",
    metadata,
    _define_text("workspace"),
    _define_text("operation"),
    _define_text("ahead", nullable=True),
    _define_text("behind", nullable=True),
    _define_integer("deadline", nullable=True),
    _define_text("episode", nullable=True),
    PrimaryKeyConstraint("workspace", "operation", name="lines_key"),
    _define_partial_index("lines_by_deadline", "deadline", where="deadline IS NOT NULL"),
    _define_partial_index("lines_by_episode", "episode", "workspace", where="episode IS NOT NULL"),
    _define_partial_index("lines_fronts", "workspace", where="ahead IS NULL"),
    sqlite_with_rowid=False,
)

PROJECTIONS = (heads, reservations, lines)

dead_letters = Table(
    "dead_letters",
    metadata,
    _define_text("id"),
    _define_text("code"),
    _define_text("message"),
    _define_text("workspace", nullable=True),
    _define_text("subject", nullable=True),
    _define_text("command_digest", nullable=True),
    _define_integer("size"),
    _define_text("digest"),
    Column("replayable", Boolean, nullable=False),
    Column("open_ended", Boolean, nullable=False),
    _define_integer("count"),
    _define_integer("first_seen"),
    _define_integer("last_seen"),
    _define_integer("resolved_at", nullable=True),
    _define_text("key_id", nullable=True),
    Column("preview", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
    PrimaryKeyConstraint("id", name="dead_letters_key"),
    _define_partial_index(
        "dead_letters_in_order", "first_seen", "id", where="resolved_at IS NULL AND count > 0"
    ),
    *(
        _define_partial_index(
            f"dead_letters_by_{name}", name, where=f"resolved_at IS NULL AND {name} IS NOT NULL"
        )
        for name in ("workspace", "command_digest")
    ),
)

TRIGGERS: frozendict[str, tuple[str, ...]] = frozendict(
    store=("update", "delete"),
    workspaces=("delete",),
    facts=("update", "delete"),
    artifacts=("update", "delete"),
    bindings=("update", "delete"),
)
"""The statements that each table's triggers refuse. `artifacts.body` and `key_id` are exempt."""
