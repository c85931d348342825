"""Bytes that a tool gave, as text where they are text and as content where they are not."""

import mimetypes

from skillyard.sdk.content import Audio, Content, File, Image

# The images that models take; any other is a file.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def as_text(data: bytes) -> str | None:
    try:
        return None if b"\0" in data else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def as_content(data: bytes, name: str, media_type: str | None = None) -> Content:
    media_type = media_type or mimetypes.guess_type(name)[0] or "application/octet-stream"
    if media_type in _IMAGES:
        return Image(data, media_type)
    return Audio(data, media_type) if media_type.startswith("audio/") else File(data, media_type, name)
