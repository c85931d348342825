"""Brings the schema up to date, and refuses to run against one that this code does not know."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import psycopg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, NullPool, create_engine, exc, text

from skillyard.errors import Invalid, SkillyardError, Unavailable
from skillyard.shipped import shipped
from skillyard.store.database import CONNECT_SECONDS
from skillyard.store.readers import grant_history

VERSION_TABLE = {"version_table": "skillyard_migrations", "version_table_schema": "public"}


def migrate(database_url: str) -> None:
    with connect(database_url) as connection:
        connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('skillyard.migrate'))"))
        if not _is_current(connection):
            _upgrade(connection)
        grant_history(driver_of(connection))


def driver_of(connection: Connection) -> psycopg.Connection[Any]:
    return cast(psycopg.Connection[Any], connection.connection.driver_connection)


def require_current_schema(database_url: str) -> None:
    with connect(database_url) as connection:
        if not _is_current(connection):
            raise SkillyardError("The database's schema is missing or out of date. Run `skillyard migrate`.")


@contextmanager
def connect(database_url: str) -> Iterator[Connection]:
    engine = create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(
            database_url,
            connect_timeout=CONNECT_SECONDS,
            client_encoding="utf8",
            options="-c search_path=public",
        ),
        poolclass=NullPool,
    )
    try:
        connection = engine.connect()
    except exc.OperationalError as error:
        cause = str(error.orig).partition("\n")[0]
        raise Unavailable(
            f"Cannot reach Postgres ({cause}). Check SKILLYARD_DATABASE_URL, or run `skillyard up`."
        ) from None
    except exc.ProgrammingError:
        # The driver's own message would repeat the password.
        raise Invalid("SKILLYARD_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST/NAME.") from None
    with connection, connection.begin():
        yield connection


def _upgrade(connection: Connection) -> None:
    if (encoding := connection.scalar(text("SHOW server_encoding"))) != "UTF8":
        raise SkillyardError(f"The database's encoding is {encoding}. Create it with ENCODING 'UTF8'.")
    config = _config()
    config.attributes["connection"] = connection
    command.upgrade(config, "head")


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
    return config


def _is_current(connection: Connection) -> bool:
    scripts = ScriptDirectory.from_config(_config())
    revision = MigrationContext.configure(connection, opts=VERSION_TABLE).get_current_revision()
    if revision and revision not in {script.revision for script in scripts.walk_revisions()}:
        raise SkillyardError(
            f"The database's schema ({revision}) is newer than this Skillyard. Upgrade Skillyard."
        )
    return revision == scripts.get_current_head()
