"""Checks arguments and results against a skill's JSON Schemas."""

from skillyard.manifest.schemas.checks import InputSchema, OutputSchema

__all__ = ["InputSchema", "OutputSchema"]
