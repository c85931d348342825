"""Alembic's entry point. `skillyard migrate` hands it a transaction, and the `alembic` command opens one."""

from contextlib import nullcontext

from alembic import context

from skillyard.common.settings import load_settings
from skillyard.store.migrate import transaction
from skillyard.store.tables import metadata

given = context.config.attributes.get("connection")
with nullcontext(given) if given else transaction(load_settings().address("database_url")) as connection:
    context.configure(
        connection=connection,
        version_table="skillyard_migrations",
        version_table_schema="public",
        target_metadata=metadata,
        include_schemas=True,
        include_name=lambda name, kind, _: kind != "schema" or name == metadata.schema,
        compare_server_default=True,
    )
    context.run_migrations()
