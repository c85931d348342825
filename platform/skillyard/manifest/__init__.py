"""What a skill is: its manifest, its schemas, its runtime's settings and its bundle.

Runners import parts of this package, so this file imports nothing.
"""
