"""What every page starts from: a signed-in key and, for a POST, a form that passed the CSRF check."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from skillyard.auth.keys import Key
from skillyard.console import outside
from skillyard.console.browsers import Browser
from skillyard.console.rendering import render
from skillyard.errors import Unauthenticated
from skillyard.protocols.http.bodies import body_limit
from skillyard.registry.catalog import Pin
from skillyard.registry.views import RegistryView
from skillyard.server.engine import Engine
from skillyard.store import inbox, lookups, sign_ins


@dataclass
class Visit:
    browser: Browser
    key: Key
    form: dict[str, str]
    notice: str | None

    @property
    def engine(self) -> Engine:
        return self.browser.engine

    @property
    def visible_caller(self) -> str | None:
        """The only caller whose calls this key may see, or None if it sees everyone's."""
        return None if lookups.sees_all(self.key) else self.key.caller

    async def registry(self) -> RegistryView:
        await self.engine.catalog.refresh()
        return RegistryView(self.engine.catalog, self.key, Pin(self.engine.catalog.revision))

    async def sees_skill(self, name: str) -> bool:
        """An approver may be shown a call to a skill that the registry does not show them."""
        return bool(await (await self.registry()).skills(retired=True, among=[name]))

    async def page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        database = self.engine.database
        if self.notice:
            await sign_ins.set_notice(database, self.browser.token, None)
        in_inbox = sum((await inbox.counts(database)).values()) if self.key.has("approve") else 0
        shell = {"key": self.key, "notice": self.notice, "in_inbox": in_inbox}
        shell["flower"] = outside.flower(self.engine.settings, self.key) is not None
        return HTMLResponse(render(template, self.browser, **shell, **values), status)

    async def done(self, notice: str, then: str) -> Response:
        """Ends a POST, so that reloading does not repeat it."""
        await sign_ins.set_notice(self.engine.database, self.browser.token, notice)
        return RedirectResponse(then, 303)


async def signed_in(http: Request) -> Visit:
    browser = Browser.of(http)
    engine = browser.engine
    sign_in = await sign_ins.find(engine.database, browser.token)
    if not (sign_in and (key := await engine.keys.get(sign_in["key_id"]))):
        raise Unauthenticated("Sign in.")
    visit = http.state.visit = Visit(browser, key, {}, sign_in["notice"])
    if http.method not in ("GET", "HEAD"):
        settings = engine.settings
        largest = settings.max_result_bytes if key.has("approve") else 0
        visit.form = await browser.read_form(body_limit(max(largest, settings.max_arguments_bytes)))
    return visit


Visiting = Annotated[Visit, Depends(signed_in)]


def needs(*roles: str) -> Any:
    """A dependency, for a router or a route that takes any of these roles."""

    async def check(visit: Visiting) -> None:
        visit.key.require(*roles)

    return Depends(check)


def own_page(path: str | None, otherwise: str = "/") -> str:
    """Where a form asks to go next, if that is in the console."""
    return path if path and re.fullmatch(r"/console/[!-\[\]-~]*", path) else otherwise
