"""The `skillyard` command."""
