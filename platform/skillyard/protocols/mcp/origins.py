"""The Host and Origin checks, which keep a web page from reaching a server on its visitor's machine."""

import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import Request, Response
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings

from skillyard.common.settings import Settings
from skillyard.protocols.http.replies import error_response

_LOCAL = ["localhost", "127.0.0.1", "[::1]"]
_LOCAL_ORIGINS = [f"{scheme}://{host}" for scheme in ("http", "https") for host in _LOCAL]
_REMEDIES = {
    421: "This server does not answer MCP under that Host. Add the name to SKILLYARD_MCP_ALLOWED_HOSTS.",
    403: "MCP requests from that Origin are refused. Add it to SKILLYARD_MCP_ALLOWED_ORIGINS.",
}


async def refusal_of(http: Request, settings: Settings) -> Response | None:
    hosts = _listed(settings.mcp_allowed_hosts)
    public = (
        [re.sub(r":\d+$", "", urlsplit(settings.public_url).netloc.lower())] if settings.public_url else []
    )
    rules = TransportSecuritySettings(
        # The server cannot know its names on a network, so there Host is checked only if a list is configured.
        validate_host="*" not in hosts and (bool(hosts) or _came_over_loopback(http)),
        allowed_hosts=_on_any_port([*_LOCAL, *public, *hosts]),
        allowed_origins=[*_on_any_port(_LOCAL_ORIGINS), *_listed(settings.mcp_allowed_origins)],
    )
    if (refused := await TransportSecurityMiddleware(rules).validate_request(http)) is None:
        return None
    return error_response(refused.status_code, "forbidden", _REMEDIES[refused.status_code])


def _came_over_loopback(http: Request) -> bool:
    address = ip_address(http.scope["server"][0])
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _listed(text: str) -> list[str]:
    return [entry.rstrip("/") for entry in text.replace(",", " ").split()]


def _on_any_port(names: list[str]) -> list[str]:
    return [*names, *(f"{name}:*" for name in names)]
