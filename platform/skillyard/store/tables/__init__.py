"""The tables as they stand. A test holds the migrations to them; only the `history` views are public."""

from skillyard.store.tables import calls, console, operations, registry, search, tools, workflows
from skillyard.store.tables.columns import metadata

__all__ = ["calls", "console", "metadata", "operations", "registry", "search", "tools", "workflows"]
