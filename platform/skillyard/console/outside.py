"""Links that leave the console: to a trace, and to Flower."""

from urllib.parse import urlsplit

from skillyard.auth.keys import Key
from skillyard.common.settings import Settings
from skillyard.errors import SkillyardError
from skillyard.store import lookups


def trace(settings: Settings, trace_id: str) -> str | None:
    return settings.trace_url and settings.trace_url.replace("{trace_id}", trace_id)


def flower(settings: Settings, key: Key) -> str | None:
    """Flower shows every caller's calls. Its password goes only to admins; others are asked for it."""
    if not lookups.sees_all(key):
        return None
    try:
        parts = urlsplit(settings.address("flower_url").strip())
    except (SkillyardError, OSError, ValueError):
        return None
    netloc = parts.netloc if key.is_admin else parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{netloc}{parts.path.rstrip('/')}"
