"""Tells an outage at a web API, which is worth another attempt, from every other reply."""

from typing import Any

import httpx2

from skillyard import Retry

TIMEOUT = httpx2.Timeout(6, connect=3)


def send(client: httpx2.Client, service: str, method: str, url: str, **request: Any) -> httpx2.Response:
    """For requests that change nothing. An outage is no `SkillError`, so it counts against the breaker."""
    try:
        reply = client.request(method, url, timeout=TIMEOUT, **request)
    except (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError) as error:
        raise Retry(f"{service} could not be reached.") from error
    if reply.is_server_error or reply.status_code == httpx2.codes.TOO_MANY_REQUESTS:
        raise Retry(f"{service} answered with HTTP {reply.status_code}.")
    return reply
