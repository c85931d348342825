"""Brings the schema up to date."""

from typing import Any

import psycopg
from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, NullPool, create_engine, text
from sqlalchemy.exc import DBAPIError

from skillyard.common.shipped import shipped
from skillyard.errors import SkillyardError
from skillyard.store.readers import grant_history
from skillyard.store.schema import connect, is_current

VERSION_TABLE = {"version_table": "skillyard_migrations", "version_table_schema": "public"}


def migrate(database_url: str) -> None:
    with connect(database_url) as driver:
        try:
            _migrate(driver)
        except DBAPIError as error:
            raise error.orig or error from None  # the driver's own, which `connect` explains


def _migrate(driver: psycopg.Connection[Any]) -> None:
    with create_engine(
        "postgresql+psycopg://", creator=lambda: driver, poolclass=NullPool
    ).begin() as connection:
        connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('skillyard.migrate'))"))
        if not is_current(driver):
            _upgrade(connection)
        grant_history(driver)


def _upgrade(connection: Connection) -> None:
    if (encoding := connection.scalar(text("SHOW server_encoding"))) != "UTF8":
        raise SkillyardError(f"The database's encoding is {encoding}. Create it with ENCODING 'UTF8'.")
    config = Config()
    config.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
    config.attributes["connection"] = connection
    command.upgrade(config, "head")
