"""Postgres: connections, tables and migrations."""
