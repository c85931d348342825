"""Workflows on their way to being published: drafts, their checks, test runs and review."""
