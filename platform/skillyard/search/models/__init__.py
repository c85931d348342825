"""Embedding models: a hub name, a folder, or an OpenAI-compatible endpoint."""
