"""What `tools()` gives."""

from collections.abc import Mapping
from typing import Any, Self


class Tools(list[Any]):
    """A list of definitions to pass to a provider's SDK, with what the server said about them."""

    route_id: str | None = None
    search: Mapping[str, Any] | None = None
    left_out: int = 0
    prompt: str | None = None

    @classmethod
    def of(cls, reply: Mapping[str, Any]) -> Self:
        tools = cls(reply["tools"])
        tools.route_id, tools.search = reply.get("route_id"), reply.get("search")
        tools.left_out, tools.prompt = reply.get("left_out", 0), reply.get("prompt")
        return tools

    def __str__(self) -> str:
        return super().__repr__() if self.prompt is None else self.prompt
