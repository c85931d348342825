"""Finds the skills that a message needs, and keeps a record of how well that went."""
