"""Finds the server's URL, the API key and the proxy."""

import os
from ipaddress import ip_address
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import httpx2

from skillyard.errors import Invalid, Unauthenticated
from skillyard.sdk.local_stack import DEFAULT_HOME, read_address


def locate(url: str | None, api_key: str | None, home: str | Path | None) -> tuple[httpx2.URL, str]:
    """The URL and the key, each from its argument, else the environment, else the local stack."""
    url = url or os.environ.get("SKILLYARD_URL")
    if api_key is None:
        api_key = os.environ.get("SKILLYARD_API_KEY") or None
    home = Path(home or os.environ.get("SKILLYARD_HOME") or DEFAULT_HOME)
    server = _parse_url(url or read_address(home, "url"))
    if api_key is None and url and not _is_local(server.host):
        raise Unauthenticated(
            f"There is no API key for {server}: set SKILLYARD_API_KEY. "
            "The local stack's key is never sent to another machine."
        )
    return server, _check_key(read_address(home, "api_key") if api_key is None else api_key)


def proxy_for(server: httpx2.URL) -> str | None:
    """The environment's proxy. A loopback server gets none: a proxy could not reach it, and would see the key."""
    if _is_local(server.host) or proxy_bypass(server.netloc.decode()):
        return None
    proxies = getproxies()
    proxy = proxies.get(server.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _is_local(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        # The text is not repeated, because a password or a key may have been put there.
        raise Invalid(
            "The server's URL (SKILLYARD_URL) must look like http://HOST:PORT or https://HOST/PREFIX."
        )
    return url


def _check_key(text: str) -> str:
    key = text.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise Unauthenticated(
            "The API key (SKILLYARD_API_KEY) is empty or holds characters that no key has. Copy it again."
        )
    return key
