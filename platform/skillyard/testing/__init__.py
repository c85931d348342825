"""Support for testing skills, and Skillyard itself. Every pytest run loads this package, so it imports nothing."""
