"""Alembic runs this for each of its commands."""

from alembic import context

from server_stub.storage.tables import Table

context.configure(
    connection=context.config.attributes["connection"], target_metadata=Table.metadata
)
context.run_migrations()
