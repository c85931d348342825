"""Embedding models: a hub name, a folder, or an OpenAI-compatible endpoint."""

from skillyard.search.models.model import Model, ModelFailed, TextRefused, open_model

__all__ = ["Model", "ModelFailed", "TextRefused", "open_model"]
