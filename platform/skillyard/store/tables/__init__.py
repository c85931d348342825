"""The tables as they stand. A test holds the migrations to them; only the `history` views are public."""

from skillyard.store.tables import calls, registry, search
from skillyard.store.tables.columns import metadata

__all__ = ["calls", "metadata", "registry", "search"]
