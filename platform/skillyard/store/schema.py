"""Refuses to run against a schema that this code does not know. It loads no Alembic, so parts start sooner."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from skillyard.common.shipped import shipped
from skillyard.errors import Invalid, SkillyardError, Unavailable
from skillyard.store.database import CONNECT_SECONDS
from skillyard.store.faults import explain, first_line


@contextmanager
def connect(database_url: str) -> Iterator[psycopg.Connection[Any]]:
    """One blocking connection, for a command."""
    try:
        with _open(database_url) as connection:
            yield connection
    except psycopg.Error as error:
        if failure := explain(error):
            raise failure from None
        raise


def _open(database_url: str) -> psycopg.Connection[Any]:
    try:
        return psycopg.connect(
            database_url,
            connect_timeout=CONNECT_SECONDS,
            client_encoding="utf8",
            options="-c search_path=public",
        )
    except psycopg.OperationalError as error:
        raise Unavailable(
            f"Cannot reach Postgres ({first_line(error)}). Check SKILLYARD_DATABASE_URL, or run `skillyard up`."
        ) from None
    except psycopg.ProgrammingError:
        # The driver's own message would repeat the password.
        raise Invalid("SKILLYARD_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST/NAME.") from None


def describe_server(database_url: str) -> tuple[str, int, str]:
    """Its version, the connections in use, and their limit."""
    with connect(database_url) as connection:
        [(version, used, limit)] = connection.execute("""
            SELECT current_setting('server_version'), sum(numbackends), current_setting('max_connections')
            FROM pg_stat_database""")
    return version, used, limit


def require_current_schema(database_url: str) -> None:
    with connect(database_url) as connection:
        if not is_current(connection):
            raise SkillyardError("The database's schema is missing or out of date. Run `skillyard migrate`.")


def revision_of(connection: psycopg.Connection[Any]) -> str | None:
    [(table,)] = connection.execute("SELECT to_regclass('public.skillyard_migrations')")
    row = table and connection.execute("SELECT version_num FROM public.skillyard_migrations").fetchone()
    return row[0] if row else None


def is_current(connection: psycopg.Connection[Any]) -> bool:
    # A migration's file is named for its revision, and they count up.
    known = sorted(file.name.partition("_")[0] for file in shipped("migrations").glob("versions/[0-9]*.py"))
    if (revision := revision_of(connection)) and revision not in known:
        raise SkillyardError(
            f"The database's schema ({revision}) is newer than this Skillyard. Upgrade Skillyard."
        )
    return revision == known[-1]
