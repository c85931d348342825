"""Signing in with a key or a link, and signing out."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from skillyard.auth.keys import Key
from skillyard.console.browsers import Browser
from skillyard.console.rendering import render
from skillyard.console.visits import Visiting, own_page
from skillyard.errors import Unauthenticated
from skillyard.store import sign_ins

router = APIRouter(prefix="/console")


def show(browser: Browser, then: str = "/", problem: str | None = None) -> Response:
    page = render("sign_in.html", browser, key=None, then=own_page(then), problem=problem)
    response = HTMLResponse(page, 401 if problem else 200)
    return browser.keep_token(response) if browser.is_new else response


@router.get("")
@router.get("/")
async def go_to_overview() -> Response:
    return RedirectResponse("/", 303)


@router.get("/sign-in")
async def ask_for_key(http: Request, then: str = "/") -> Response:
    return show(Browser.of(http), then)


@router.post("/sign-in")
async def sign_in(http: Request) -> Response:
    browser = Browser.of(http)
    form = await browser.read_form(16 * 1024)
    then, database = own_page(form.get("then")), browser.engine.database
    try:
        key = await (
            _of_link(browser, form["link"]) if "link" in form else _typed(browser, form.get("key", ""))
        )
    except Unauthenticated as error:
        return show(browser, then, str(error))
    await sign_ins.end(database, browser.token)
    browser.token = await sign_ins.begin(database, key.id)
    return browser.keep_token(RedirectResponse(then, 303), sign_ins.SIGN_IN_SECONDS)


@router.post("/sign-out")
async def sign_out(visit: Visiting) -> Response:
    await sign_ins.end(visit.engine.database, visit.browser.token)
    visit.browser.token = sign_ins.new_token()
    return visit.browser.keep_token(RedirectResponse("/", 303))


async def _typed(browser: Browser, secret: str) -> Key:
    try:
        return await browser.engine.keys.authenticate(secret.strip())
    except Unauthenticated:
        raise Unauthenticated("That key is unknown or revoked. Check that you copied all of it.") from None


async def _of_link(browser: Browser, token: str) -> Key:
    key_id = await sign_ins.spend_link(browser.engine.database, token)
    if key_id and (key := await browser.engine.keys.get(key_id)):
        return key
    raise Unauthenticated("That link has been used, or has expired. `skillyard console` prints a new one.")
