"""Tells people when something needs them, and again when it no longer does."""
