"""The tour that `skillyard demo` gives."""
