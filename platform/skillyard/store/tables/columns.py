"""What the tables share."""

from typing import Any

from sqlalchemy import Column, DateTime, MetaData, func

metadata = MetaData(schema="skillyard")


def required(name: str, *definition: Any, **options: Any) -> Column[Any]:
    return Column(name, *definition, nullable=False, **options)


def moment(name: str, **options: Any) -> Column[Any]:
    return Column(name, DateTime(timezone=True), **options)


def stamped(name: str) -> Column[Any]:
    return moment(name, nullable=False, server_default=func.now())
