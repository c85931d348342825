"""Keeping an installation healthy: background upkeep, pruning, diagnosis and backups."""
