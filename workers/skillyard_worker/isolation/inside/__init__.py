"""The code that runs in the sandbox with the skill. It imports little, and the worker trusts none of it."""
