"""The workflow language: its steps, its expressions and their checks."""
