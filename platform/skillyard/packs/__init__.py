"""Reads skills from folders and files into builds. Their code is never imported in this process."""

from skillyard.packs.loading import load_builds

__all__ = ["load_builds"]
