"""A role that reads the `history` views and nothing else, and logins that have it.

Roles belong to the whole Postgres cluster. Each database has its own, so a reader of one sees no other.
"""

import re
import secrets
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.sql import SQL, Composable, Identifier, Literal

from skillyard.errors import Conflict, Forbidden, Invalid, NotFound

Connection = psycopg.Connection[Any]

_LIMITS = {
    "search_path": "history",
    "default_transaction_read_only": "on",
    # An open snapshot keeps Postgres from reclaiming the rows that calls leave behind.
    "statement_timeout": "5min",
    "idle_in_transaction_session_timeout": "1min",
}


def grant_history(connection: Connection) -> None:
    """Creates the readers' role if this user may, and grants it every view if it exists."""
    role = role_name(connection)
    if not _exists(connection, role):
        with suppress(psycopg.errors.InsufficientPrivilege), connection.transaction():
            _execute(connection, "CREATE ROLE {} NOLOGIN", Identifier(role))
    if not _exists(connection, role):
        return
    for grant in ("USAGE ON SCHEMA history", "SELECT ON ALL TABLES IN SCHEMA history"):
        _execute(connection, "GRANT {} TO {}", SQL(grant), Identifier(role))


def role_name(connection: Connection) -> str:
    [(name,)] = connection.execute("SELECT ('history_of_' || current_database())::name::text")
    return str(name)


def create_login(connection: Connection, name: str) -> str:
    """Creates a reader, or resets an existing reader's password. Returns the password."""
    if not re.fullmatch(r"(?!pg_|public$|none$)[a-z][a-z0-9_]{0,62}", name):
        raise Invalid("A reader's name is lower-case letters, digits and _, such as `analyst`.")
    login, password = Identifier(name), secrets.token_hex(24)
    is_new = not _exists(connection, name)
    if not (is_new or _is_reader(connection, name)):
        raise Conflict(
            f"Postgres has a role {name} that is not a reader of this database. Choose another name."
        )
    # Hashed here, so that the password is in no statement that Postgres might log.
    verifier = connection.pgconn.encrypt_password(password.encode(), name.encode(), b"scram-sha-256").decode()
    role = Identifier(role_name(connection))
    try:
        with connection.transaction():
            grant_history(connection)
            if is_new:
                _execute(connection, "CREATE ROLE {} LOGIN CONNECTION LIMIT 10", login)
                _execute(connection, "GRANT {} TO {}", role, login)
                _execute(connection, "COMMENT ON ROLE {} IS {}", login, Literal(_comment(connection)))
                for setting, value in _LIMITS.items():
                    _execute(connection, "ALTER ROLE {} SET {} = {}", login, SQL(setting), Literal(value))
            _execute(connection, "ALTER ROLE {} PASSWORD {}", login, Literal(verifier))
    except psycopg.errors.InsufficientPrivilege:
        raise Forbidden(
            f"This database user may not manage roles. Have an administrator run: {_creation_advice(connection)} "
            f"CREATE ROLE {name} LOGIN PASSWORD '...' IN ROLE {role.as_string(connection)}; "
            "and then run `skillyard migrate`, which grants the views."
        ) from None
    return password


def _creation_advice(connection: Connection) -> str:
    role = role_name(connection)
    return "" if _exists(connection, role) else f"CREATE ROLE {Identifier(role).as_string(connection)};"


def drop_login(connection: Connection, name: str) -> None:
    if not (name.isascii() and _is_reader(connection, name)):
        raise NotFound("This database has no reader of that name.")
    try:
        _execute(connection, "REVOKE {} FROM {}", Identifier(role_name(connection)), Identifier(name))
        _execute(connection, "DROP ROLE {}", Identifier(name))
    except (psycopg.errors.InsufficientPrivilege, psycopg.errors.DependentObjectsStillExist) as error:
        raise Conflict(
            f"Postgres will not drop {name} ({error.diag.message_primary}). Ask its administrator."
        ) from None


def _execute(connection: Connection, template: str, *parts: Composable) -> None:
    connection.execute(SQL(template).format(*parts))


def _comment(connection: Connection) -> str:
    return f"Skillyard reader, in {role_name(connection)}"


def _exists(connection: Connection, role: str) -> bool:
    return connection.execute("SELECT FROM pg_roles WHERE rolname = %s", [role]).rowcount > 0


def _is_reader(connection: Connection, role: str) -> bool:
    """Judged by the comment on the role. Membership would also match the user who created the readers' role."""
    sql = "SELECT FROM pg_roles WHERE rolname = %s AND shobj_description(oid, 'pg_authid') = %s"
    return connection.execute(sql, [role, _comment(connection)]).rowcount > 0
