"""Add the tables of chunked uploads."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
CHUNK_KEY = ("workspace", "operation", "digest")


def upgrade() -> None:
    op.create_table(
        "chunks",
        *(sa.Column(name, TEXT, nullable=False) for name in CHUNK_KEY),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("key_id", TEXT),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("operation", "workspace", "digest", name="chunks_key"),
    )
    op.create_table(
        "chunk_bindings",
        *(sa.Column(name, TEXT, nullable=False) for name in CHUNK_KEY),
        sa.PrimaryKeyConstraint("operation", "workspace", "digest", name="chunk_bindings_key"),
        sa.ForeignKeyConstraint(
            CHUNK_KEY,
            [f"chunks.{name}" for name in CHUNK_KEY],
            name="chunk_bindings_chunk",
            ondelete="RESTRICT",
        ),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "uploads",
        sa.Column("workspace", TEXT, nullable=False),
        sa.Column("operation", TEXT, nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("operation", "workspace", name="uploads_key"),
        sqlite_with_rowid=False,
    )
    op.create_index("uploads_by_expiry", "uploads", ["expires_at"])
    if op.get_bind().dialect.name == "postgresql":
        # Statistics would copy bodies into the catalogue, where erasure does not reach them.
        # EXTERNAL disables compression, which is slow, and useless on an encrypted body.
        op.execute(
            "ALTER TABLE chunks ALTER body SET STATISTICS 0, ALTER body SET STORAGE EXTERNAL"
        )
