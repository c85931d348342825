"""The migrations build the tables as they are declared, and code refuses a schema that it does not know."""

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import NullPool, create_engine

from skillyard.errors import SkillyardError
from skillyard.store.migrate import VERSION_TABLE, migrate
from skillyard.store.schema import require_current_schema
from skillyard.store.tables import metadata


def test_the_migrations_match_the_tables(database_url):
    options = {"include_schemas": True, "compare_server_default": True, **VERSION_TABLE}
    options["include_name"] = lambda name, kind, _: kind != "schema" or name == "skillyard"
    engine = create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(database_url, options="-c search_path=public"),
        poolclass=NullPool,
    )
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []


def test_an_empty_database_must_be_migrated_and_migrating_twice_is_harmless(servers):
    url = servers.create_database(migrated=False)
    with pytest.raises(SkillyardError, match="Run `skillyard migrate`"):
        require_current_schema(url)
    migrate(url)
    migrate(url)
    require_current_schema(url)


@pytest.mark.parametrize("use", [migrate, require_current_schema])
def test_a_newer_schema_is_refused(database_url, use):
    with psycopg.connect(database_url) as connection:
        connection.execute("UPDATE public.skillyard_migrations SET version_num = '9999'")
    with pytest.raises(SkillyardError, match="newer than this Skillyard"):
        use(database_url)
