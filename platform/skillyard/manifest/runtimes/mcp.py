"""`runtime: mcp`: one tool of an MCP server, which is a program or an address."""

from typing import Any, Literal

from pydantic import Field, StrictBool, StrictStr

from skillyard.manifest.fields import Label, Text
from skillyard.manifest.runtimes.execute import Execute, Variable
from skillyard.manifest.runtimes.http import HeaderName, check_headers, check_url
from skillyard.manifest.runtimes.scope import PlaceholderScope
from skillyard.manifest.schemas.soundness import FieldError


class McpExecute(Execute):
    runtime: Literal["mcp"]
    tool: Label
    command: tuple[StrictStr, ...] = ()
    env: dict[Variable, StrictStr] = Field(default_factory=dict)
    url: Text | None = None
    headers: dict[HeaderName, StrictStr] = Field(default_factory=dict)
    errors_change_nothing: StrictBool = False

    def check_against(self, input_schema: dict[str, Any]) -> None:
        scope = PlaceholderScope(self, None)  # The server outlives a call, so it cannot use a call's values.
        if bool(self.command) == bool(self.url):
            raise FieldError((), "needs either `command` or `url`, to say where the server is")
        if stray := "env" if self.url and self.env else "headers" if self.command and self.headers else None:
            raise FieldError(
                (stray,), "does nothing here: `env` goes with `command`, and `headers` with `url`"
            )
        if self.url:
            check_url(self.url, scope)
        check_headers(self.headers, scope)
        for name, text in self.env.items():
            scope.setting(text, ("env", name))
        for index, text in enumerate(self.command):
            if scope.template(text, ("command", index)).names:
                raise FieldError(("command", index), "holds a secret, and a command line is public; use env")
