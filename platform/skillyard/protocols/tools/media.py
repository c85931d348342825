"""Reads images, audio and files from content blocks, and words them for formats that take only text."""

from dataclasses import dataclass
from urllib.parse import unquote

from skillyard.sdk.content import Block
from skillyard.sdk.jsonvalues import shorten

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF = "application/pdf"


@dataclass(frozen=True, slots=True)
class Media:
    mime_type: str
    data: str  # base64
    name: str = "file"

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.data}"

    def left_out(self, reason: str) -> str:
        size = len(self.data.rstrip("=")) * 3 // 4
        return f"[The result includes {size:,} bytes of {shorten(self.mime_type, 80)}, not shown: {reason}.]"


def media_of(block: Block) -> Media | None:
    match block:
        case {"type": "image" | "audio"}:
            return Media(block["mimeType"], block["data"])
        case {"type": "resource", "resource": resource} if "text" not in resource:
            name = unquote(resource["uri"].rpartition("/")[2]) or "file"
            return Media(resource.get("mimeType") or "application/octet-stream", resource["blob"], name)
    return None


def mention(block: Block) -> str:
    """The block as text alone."""
    if media := media_of(block):
        return media.left_out("this model's API cannot take it in a tool result")
    match block:
        case {"type": "resource", "resource": resource}:
            return f"[{resource['uri']}]\n{resource['text']}"
        case {"type": "resource_link"}:
            return f"[{block['name']}]({block['uri']})"
    return str(block["text"])
