"""The tables, for building queries. A test compares them with the migrations. Only `history` is public."""

from skillyard.store.tables import calls, console, operations, registry, search, tools, workflows
from skillyard.store.tables.columns import metadata

__all__ = ["calls", "console", "metadata", "operations", "registry", "search", "tools", "workflows"]
