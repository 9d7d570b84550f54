"""Alembic's entry point. `schema.migrate_schema` supplies a connection with an open transaction."""

from alembic import context

from settleq.ledger.tables import version_table

context.configure(
    connection=context.config.attributes["connection"], version_table=version_table.name
)
context.run_migrations()
