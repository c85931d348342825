"""Runs inside the sandbox, beside the skill. It imports little, and the worker trusts none of it."""
