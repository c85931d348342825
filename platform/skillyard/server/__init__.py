"""Puts the parts of a server process together, and runs its periodic tasks."""
