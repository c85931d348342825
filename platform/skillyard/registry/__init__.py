"""What exists, and in which version."""
