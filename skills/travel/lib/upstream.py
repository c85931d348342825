"""Tells an outage at a web API, which is worth another attempt, from every other reply."""

from typing import Any

import httpx

from skillyard import Retry

TIMEOUT = httpx.Timeout(6, connect=3)


def send(client: httpx.Client, service: str, method: str, url: str, **request: Any) -> httpx.Response:
    """For requests that change nothing. An outage is no `SkillError`, so it counts against the breaker."""
    try:
        reply = client.request(method, url, timeout=TIMEOUT, **request)
    except (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError) as error:
        raise Retry(f"{service} could not be reached.") from error
    if reply.is_server_error or reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
        raise Retry(f"{service} answered with HTTP {reply.status_code}.")
    return reply
