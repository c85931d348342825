"""Tables of the registry and of API keys."""
