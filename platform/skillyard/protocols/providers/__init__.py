"""Tools, calls and results in each provider's shape. Adding a format is a file here and a line below."""

from skillyard.errors import Invalid
from skillyard.protocols.providers import anthropic, gemini, mcp, openai_chat, openai_responses
from skillyard.protocols.providers.shape import Format
from skillyard.sdk.jsonvalues import shorten

FORMATS: dict[str, Format] = {
    "openai": openai_chat.FORMAT,
    "openai-responses": openai_responses.FORMAT,
    "anthropic": anthropic.FORMAT,
    "gemini": gemini.FORMAT,
    "mcp": mcp.FORMAT,
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise Invalid(f"There is no format {shorten(name, 40)!r}. The formats are {', '.join(FORMATS)}.")
    return FORMATS[name]
