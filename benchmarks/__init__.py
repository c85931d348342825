"""Skillyard's overhead beside its peers', measured in one run: `python -m benchmarks`."""
