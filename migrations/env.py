"""Alembic's entry point. `skillyard migrate` hands it an open transaction."""

from alembic import context

from skillyard.store.migrate import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], **VERSION_TABLE)
context.run_migrations()
