"""Fills a request's template. Each value is encoded for its place, so it can fill no other."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

import httpx2

from skillyard.errors import Retry, SkillError
from skillyard.manifest.placeholders import TextTemplate, Values, as_text, for_each_item
from skillyard.sdk.jsonvalues import dumps

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_CONTENT_TYPES = {
    "json": "application/json",
    "form": "application/x-www-form-urlencoded",
    "text": "text/plain; charset=utf-8",
}
_MISSING = object()


def build_request(template: Mapping[str, Any], values: Values) -> httpx2.Request:
    """`template` has method, url, query, headers, body and body_format, as a manifest does."""
    url = fill_url(template["url"], values)
    if query := _pairs(template["query"], values):
        url += ("&" if "?" in url else "?") + query
    headers = httpx2.Headers({"User-Agent": "skillyard"}, encoding="utf-8")
    if (body := _body(template["body"], template["body_format"], values)) is not None:
        headers["Content-Type"] = _CONTENT_TYPES[template["body_format"]]
    for name, text in fill_headers(template["headers"], values).items():
        headers[name] = text
    try:
        return httpx2.Request(template["method"], url, headers=headers, content=body)
    except httpx2.InvalidURL:
        raise SkillError("The arguments make the address too long. Send less at a time.") from None


def fill_url(text: str, values: Values) -> str:
    template = TextTemplate(text)
    url = template.literals[0]
    for name, literal in zip(template.names, template.literals[1:], strict=True):
        if name not in values:
            raise SkillError(f"{_shown(name)} must not be null. Give it a value.")
        value = as_text(values[name])
        if not url:
            url = _base(name, value, keep_slash=not literal.startswith("/"))
        else:
            if "?" not in url:
                _check_segment(name, value)
            url += quote(value, safe="")
        url += literal
    return url


def fill_headers(templates: Mapping[str, str], values: Values) -> dict[str, str]:
    def encode(name: str, text: str) -> str:
        if _CONTROL.search(text):
            raise SkillError(
                f"{_shown(name)} goes in a header, so it must hold no line break or control character."
            )
        return text

    filled = {name: TextTemplate(text).text(values, encode) for name, text in templates.items()}
    return {name: text.strip(" \t\n") for name, text in filled.items() if text is not None}


def _base(name: str, value: str, *, keep_slash: bool) -> str:
    """A URL may start with a secret, which the worker's operator sets."""
    try:
        url = httpx2.URL(value := value.strip())
        is_sound = url.scheme in ("http", "https") and url.host and not url.userinfo and "#" not in value
    except httpx2.InvalidURL:
        is_sound = False
    if not is_sound:
        raise Retry(f"The worker's {name} is not an http or https address without credentials or #.")
    return value if keep_slash else value.removesuffix("/")


def _check_segment(name: str, value: str) -> None:
    # A slash is encoded, but some servers decode it before they resolve dots.
    if not value or {".", ".."} & set(re.split(r"[/\\;]", value)):
        raise SkillError(
            f"{_shown(name)} goes in the address's path, so it cannot be empty or hold . or .. as a step."
        )


def _pairs(templates: Mapping[str, str], values: Values) -> str:
    """A list repeats its key, and a missing value leaves it out."""
    pairs = [
        (key, text)
        for key, template in zip(templates, map(TextTemplate, templates.values()), strict=True)
        for each in for_each_item(template.names, values)
        if (text := template.text(each)) is not None
    ]
    return urlencode(pairs, quote_via=quote)


def _body(template: Any, body_format: str, values: Values) -> str | None:
    if template is None:
        return None
    if body_format == "form":
        return _pairs(template, values)
    if body_format == "text":
        return TextTemplate(template).text(values)
    value = _json(template, values)
    return None if value is _MISSING else dumps(value)


def _json(value: Any, values: Values) -> Any:
    if isinstance(value, dict):
        fields = ((key, _json(item, values)) for key, item in value.items())
        return {key: item for key, item in fields if item is not _MISSING}
    if isinstance(value, list):
        return [filled for item in value if (filled := _json(item, values)) is not _MISSING]
    if not isinstance(value, str):
        return value
    template = TextTemplate(value)
    if not template.is_whole:
        return _MISSING if (text := template.text(values)) is None else text
    [name] = template.names
    # A null that was given is sent: to many services it means "clear this field".
    is_null = name.startswith("args.") and name.removeprefix("args.") in values.get("args", ())
    return values.get(name, None if is_null else _MISSING)


def _shown(name: str) -> str:
    return name.removeprefix("args.")
