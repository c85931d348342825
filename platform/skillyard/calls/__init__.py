"""Admits, tracks and ends calls."""
