"""Support for testing skills, and Skillyard itself."""
