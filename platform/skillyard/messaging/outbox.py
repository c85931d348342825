"""Delivers the outbox, signed as Standard Webhooks prescribe. A resent message keeps its `webhook-id`."""

import asyncio
import base64
import random
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Self

import httpx2
import structlog
from standardwebhooks.webhooks import Webhook as Signer

from skillyard.common.settings import Settings
from skillyard.errors import Invalid
from skillyard.store import outbox
from skillyard.store.database import Queries, Row

AT_ONCE = 8
TIMEOUT_SECONDS = 15
MAX_PAUSE_SECONDS = 600
GIVE_UP_AFTER = timedelta(days=3)
_SECRET_BYTES = 24

log = structlog.get_logger()


class Webhook:
    def __init__(self, url: httpx2.URL, secret: bytes) -> None:
        self._url = url
        self._signer = Signer(secret)

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """The configured webhook, if any. Errors quote neither setting, since such URLs often hold a token."""
        if settings.webhook_url is None:
            return None
        url, secret = httpx2.URL(), b""
        with suppress(httpx2.InvalidURL):
            url = httpx2.URL(settings.webhook_url.strip())
        if url.scheme not in ("http", "https") or not url.host:
            raise Invalid("SKILLYARD_WEBHOOK_URL must look like https://HOST/PATH.")
        with suppress(ValueError):
            encoded = (settings.webhook_secret or "").strip().removeprefix("whsec_").rstrip("=")
            secret = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        if len(secret) < _SECRET_BYTES:
            raise Invalid(
                f"A webhook needs SKILLYARD_WEBHOOK_SECRET: whsec_ and at least {_SECRET_BYTES} bytes in base64. "
                'Make one with: echo "whsec_$(openssl rand -base64 32)"'
            )
        return cls(url, secret)

    async def deliver(self, queries: Queries) -> None:
        """Sends what is due. It stops when a whole batch fails, to spare a receiver that is down."""
        if not (messages := await _claim(queries)):
            return
        async with httpx2.AsyncClient(timeout=None) as client:
            while messages:
                problems = await asyncio.gather(*(self._send(client, message) for message in messages))
                for message, problem in zip(messages, problems, strict=True):
                    await _conclude(queries, message, problem)
                messages = [] if all(problems) else await _claim(queries)

    async def _send(self, client: httpx2.AsyncClient, message: Row) -> str | None:
        """Returns what went wrong, or None."""
        name, now = f"msg_{message['alert_id'].hex}_{message['event']}", datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": name,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(name, now, message["body"]),
        }
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                client.stream("POST", self._url, content=message["body"].encode(), headers=headers) as reply,
            ):
                return None if reply.is_success else f"it answered {reply.status_code}"
        except TimeoutError:
            return f"it gave no answer in {TIMEOUT_SECONDS} s"
        except httpx2.HTTPError as error:
            return f"it could not be reached ({type(error).__name__})"


async def _claim(queries: Queries) -> list[Row]:
    return await outbox.claim(queries, AT_ONCE, 2 * TIMEOUT_SECONDS)


async def _conclude(queries: Queries, message: Row, problem: str | None) -> None:
    pause = min(2 ** min(message["attempts"] - 1, 10), MAX_PAUSE_SECONDS) * random.uniform(0.8, 1.2)
    row = await outbox.record_attempt(queries, message["id"], problem, pause, GIVE_UP_AFTER)
    if row and problem:
        event = "webhook_failed" if row["due_at"] else "webhook_given_up"
        log.warning(event, alert_id=str(message["alert_id"]), attempts=message["attempts"], problem=problem)
