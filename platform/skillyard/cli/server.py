"""How commands reach the server. They give up on an outage sooner than a program does, since a person waits."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skillyard.client import Client


def connect(home: Path | None, **options: Any) -> "Client":
    from skillyard.client import Client

    return Client(home=home, retry_seconds=10, **options)


def send_patiently(home: Path | None, method: str, path: str, **options: Any) -> Any:
    """For routes that may work for long, such as a publish or a report."""
    with connect(home, timeout=120) as client:
        return client.send(method, path, **options)
