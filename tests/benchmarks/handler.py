"""The handler that a user of another queue would write: decode, then one transaction."""

import json
import os
from functools import cache

import sqlalchemy as sa

metadata = sa.MetaData()
heads = sa.Table(
    "peer_heads",
    metadata,
    sa.Column("workspace", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer),
)
events = sa.Table(
    "peer_events",
    metadata,
    sa.Column("workspace", sa.Text, primary_key=True),
    sa.Column("identity", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer),
    sa.Column("body", sa.Text),
)
# Built once, as a user who cared about speed would.
IN_WORKSPACE = heads.c.workspace == sa.bindparam("name")
FIND_EVENT = sa.select(events.c.position).where(
    events.c.workspace == sa.bindparam("name"), events.c.identity == sa.bindparam("identity")
)
LOCK_HEAD = sa.select(heads.c.position).where(IN_WORKSPACE).with_for_update()
APPEND_EVENT = events.insert()
MOVE_HEAD = heads.update().where(IN_WORKSPACE)


def create_engine(url):
    if not url.startswith("sqlite"):
        return sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    engine = sa.create_engine(url, connect_args={"isolation_level": None, "timeout": 30})
    sa.event.listen(
        engine,
        "connect",
        lambda driver_connection, _: driver_connection.execute("PRAGMA synchronous = FULL"),
    )
    sa.event.listen(
        engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE")
    )
    return engine


def create_tables(url, workspaces):
    engine = create_engine(url)
    with engine.begin() as connection:
        metadata.create_all(connection)
        connection.execute(
            heads.insert(),
            [{"workspace": workspace_id, "position": 0} for workspace_id in workspaces],
        )
    engine.dispose()


@cache
def _get_engine():
    return create_engine(os.environ["SETTLEQ_DATABASE_URL"])


def handle_command(text):
    command = json.loads(text)
    workspace_id, identity = command["workspace"], f"{command['type']} {command['operation']}"
    with _get_engine().begin() as connection:
        if position := connection.scalar(FIND_EVENT, {"name": workspace_id, "identity": identity}):
            return {"position": position, "adopted": True}
        position = connection.scalar(LOCK_HEAD, {"name": workspace_id}) + 1
        row = {"workspace": workspace_id, "identity": identity, "position": position, "body": text}
        connection.execute(APPEND_EVENT, row)
        connection.execute(MOVE_HEAD, {"name": workspace_id, "position": position})
    return {"position": position, "adopted": False}
