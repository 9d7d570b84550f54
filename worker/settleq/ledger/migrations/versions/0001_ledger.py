"""Create the ledger."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
NUMBER = sa.BigInteger()
BYTES = sa.LargeBinary()
FLAG = sa.Boolean()


def upgrade() -> None:
    store = create(
        "store",
        {"singleton": NUMBER, "id": TEXT},
        sa.CheckConstraint("singleton = 1", name="store_has_one_row"),
        key=["singleton"],
    )
    op.bulk_insert(store, [{"singleton": 1, "id": secrets.token_hex(32)}])
    create("checksums", {"migration": TEXT, "checksum": TEXT}, key=["migration"])
    create("artifact_keys", {"id": TEXT, "fingerprint": TEXT}, key=["id"])
    create("workspaces", {"workspace": TEXT, "position": NUMBER}, key=["workspace"], narrow=True)
    create_record()
    create_projections()
    create_dead_letters()
    create_guards()
    keep_bodies_out_of_statistics()


def create_record() -> None:
    create(
        "facts",
        {
            "workspace": TEXT,
            "position": NUMBER,
            "subject": TEXT,
            "stage": TEXT,
            "thread?": TEXT,
            "id": TEXT,
            "body": BYTES,
        },
        sa.CheckConstraint("position > 0", name="facts_start_at_one"),
        key=["workspace", "position"],
    )
    op.create_index(
        "facts_once_per_stage",
        "facts",
        ["subject", "workspace", "stage"],
        unique=True,
        postgresql_ops={"workspace": 'COLLATE "POSIX"'},
    )
    partial_index("facts_by_thread", "facts", ["thread", "position"], "thread IS NOT NULL")
    create(
        "artifacts",
        {"workspace": TEXT, "id": TEXT, "digest": TEXT, "key_id?": TEXT, "body?": BYTES},
        key=["id", "workspace", "digest"],
    )
    create(
        "bindings",
        {
            "workspace": TEXT,
            "operation": TEXT,
            "position": NUMBER,
            "input_id": TEXT,
            "input_digest": TEXT,
            "preview_id": TEXT,
            "preview_digest": TEXT,
            "admitted_at": NUMBER,
        },
        sa.ForeignKeyConstraint(
            ["workspace", "position"],
            ["facts.workspace", "facts.position"],
            name="bindings_admission",
        ),
        *(
            sa.ForeignKeyConstraint(
                ["workspace", f"{part}_id", f"{part}_digest"],
                ["artifacts.workspace", "artifacts.id", "artifacts.digest"],
                name=f"bindings_{part}",
            )
            for part in ("input", "preview")
        ),
        key=["operation", "workspace"],
    )


def create_projections() -> None:
    create(
        "heads",
        {
            "workspace": TEXT,
            "epoch": NUMBER,
            "revision": NUMBER,
            "event": TEXT,
            "commit_id": TEXT,
            "tree_id": TEXT,
        },
        key=["workspace"],
        narrow=True,
    )
    create("reservations", {"workspace": TEXT, "operation": TEXT}, key=["workspace"], narrow=True)
    create(
        "lines",
        {
            "workspace": TEXT,
            "operation": TEXT,
            "ahead?": TEXT,
            "behind?": TEXT,
            "deadline?": NUMBER,
            "episode?": TEXT,
        },
        key=["workspace", "operation"],
        narrow=True,
    )
    partial_index("lines_by_deadline", "lines", ["deadline"], "deadline IS NOT NULL")
    partial_index("lines_by_episode", "lines", ["episode", "workspace"], "episode IS NOT NULL")
    partial_index("lines_fronts", "lines", ["workspace"], "ahead IS NULL")


def create_dead_letters() -> None:
    create(
        "dead_letters",
        {
            "id": TEXT,
            "code": TEXT,
            "message": TEXT,
            "workspace?": TEXT,
            "subject?": TEXT,
            "command_digest?": TEXT,
            "size": NUMBER,
            "digest": TEXT,
            "replayable": FLAG,
            "open_ended": FLAG,
            "count": NUMBER,
            "first_seen": NUMBER,
            "last_seen": NUMBER,
            "resolved_at?": NUMBER,
            "key_id?": TEXT,
            "preview": BYTES,
            "body": BYTES,
        },
        key=["id"],
    )
    for name, columns, condition in (
        ("dead_letters_in_order", ["first_seen", "id"], "count > 0"),
        ("dead_letters_by_workspace", ["workspace"], "workspace IS NOT NULL"),
        ("dead_letters_by_command_digest", ["command_digest"], "command_digest IS NOT NULL"),
    ):
        partial_index(name, "dead_letters", columns, f"resolved_at IS NULL AND {condition}")


def keep_bodies_out_of_statistics() -> None:
    """PostgreSQL copies sample values into its catalogue, where erasing would not reach them."""
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER TABLE artifacts ALTER body SET STATISTICS 0")
        op.execute(
            "ALTER TABLE dead_letters ALTER body SET STATISTICS 0, ALTER preview SET STATISTICS 0,"
            " ALTER message SET STATISTICS 0"
        )


def create_guards() -> None:
    guards = {
        "store": ["UPDATE", "DELETE"],
        "workspaces": ["DELETE"],
        "facts": ["UPDATE", "DELETE"],
        "artifacts": ["UPDATE OF workspace, id, digest", "DELETE"],
        "bindings": ["UPDATE", "DELETE"],
    }
    postgres = op.get_bind().dialect.name == "postgresql"
    if postgres:
        op.execute(
            "CREATE FUNCTION settleq_refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
            " RAISE EXCEPTION USING MESSAGE = TG_TABLE_NAME || ' is append-only',"
            " ERRCODE = 'restrict_violation'; END $$"
        )
    for table, events in guards.items():
        for event in events:
            name = f"{table}_refuses_{event.split()[0].lower()}"
            if postgres:
                event = event.replace("DELETE", "DELETE OR TRUNCATE")
                action = "FOR EACH STATEMENT EXECUTE FUNCTION settleq_refuse()"
            else:
                action = f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
            op.execute(f"CREATE TRIGGER {name} BEFORE {event} ON {table} {action}")


def create(
    name: str,
    columns: dict[str, sa.types.TypeEngine[Any]],
    *constraints: sa.Constraint,
    key: list[str],
    narrow: bool = False,
) -> sa.Table:
    """Create a table. A column whose name ends in `?` may be null."""
    return op.create_table(
        name,
        *(
            sa.Column(column.rstrip("?"), kind, nullable=column.endswith("?"), autoincrement=False)
            for column, kind in columns.items()
        ),
        sa.PrimaryKeyConstraint(*key, name=f"{name}_key"),
        *constraints,
        sqlite_with_rowid=not narrow,
    )


def partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    op.create_index(
        name, table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where)
    )
