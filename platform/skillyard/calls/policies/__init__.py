"""One rule a module, each readable alone."""
