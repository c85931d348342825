"""Reverses the finished steps of a parent that did not succeed."""
