"""Turns SQLAlchemy Core statements into what the driver sends."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import ClauseElement, ColumnClause, literal_column
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

Statement = str | ClauseElement

_DIALECT = PGDialect_psycopg()  # type: ignore[no-untyped-call]
_compiled: WeakKeyDictionary[ClauseElement, tuple[str, dict[str, Any]]] = WeakKeyDictionary()


def bind(statement: Statement, parameters: Mapping[str, Any] | None) -> tuple[str, Mapping[str, Any] | None]:
    """The SQL and its values. A statement that is kept in a constant is compiled only once."""
    if isinstance(statement, str):
        return statement, parameters
    if (known := _compiled.get(statement)) is None:
        compiled = statement.compile(dialect=_DIALECT)
        names = compiled.bind_names  # type: ignore[attr-defined]
        known = _compiled[statement] = (
            str(compiled),
            {n: b.effective_value for b, n in names.items() if not b.required},
        )
    sql, values = known
    return sql, {**(parameters or {}), **values}


def constant(word: str) -> ColumnClause[Any]:
    """One of our own words, written into the SQL. A prepared statement can use a partial index only that way."""
    return literal_column(f"'{word}'")
