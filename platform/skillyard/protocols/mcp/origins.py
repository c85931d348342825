"""The Host and Origin checks, which keep a web page from reaching a server on its visitor's machine."""

from ipaddress import ip_address

from fastapi import Request, Response
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings

from skillyard.common.settings import Settings
from skillyard.protocols.http.failures import error_response

_LOCAL = ["localhost", "127.0.0.1", "[::1]"]
_REMEDIES = {
    421: "This server does not answer MCP under that Host. Add the name to SKILLYARD_MCP_ALLOWED_HOSTS.",
    403: "MCP requests from that Origin are refused. Add it to SKILLYARD_MCP_ALLOWED_ORIGINS.",
}


class OriginCheck:
    def __init__(self, settings: Settings) -> None:
        self._hosts = _listed(settings.mcp_allowed_hosts)
        local_origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in _LOCAL]
        self._rules = TransportSecuritySettings(
            allowed_hosts=_on_any_port([*_LOCAL, *self._hosts]),
            allowed_origins=[*_on_any_port(local_origins), *_listed(settings.mcp_allowed_origins)],
        )

    async def refusal(self, http: Request) -> Response | None:
        # The server cannot know its names on a network, so there Host is checked only if a list is configured.
        checks_host = "*" not in self._hosts and (bool(self._hosts) or _came_over_loopback(http))
        rules = self._rules.model_copy(update={"validate_host": checks_host})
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
