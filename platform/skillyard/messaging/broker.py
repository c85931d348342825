"""Celery and Redis. A message only tells a worker to try to claim a call, so losing or repeating one is harmless."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any, Self, TypeVar
from uuid import UUID

import structlog
from celery.events import get_exchange

from skillyard.errors import Invalid, Unavailable
from skillyard.messaging.transport import celery_app, check_broker
from skillyard.store.records import Call

T = TypeVar("T")

TASK = "skillyard.run"
EVENT_BATCH_SECONDS = 0.1
RECHECK_SECONDS = 5.0

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Message:
    call_id: UUID
    queue: str
    published_at: float  # on the database's clock

    @classmethod
    def received(cls, request: dict[str, Any]) -> Self:
        """From what Celery gives its pool."""
        queue = request["delivery_info"]["routing_key"]
        return cls(UUID(request["id"]), queue, float(request.get("published_at", 0)))

    def envelope(self) -> str:
        """A Celery task with no arguments, as Kombu keeps it in Redis. Its producer would make a client for each."""
        headers = {"lang": "py", "task": TASK, "id": str(self.call_id), "published_at": self.published_at}
        properties = {
            "delivery_tag": secrets.token_hex(16),
            "delivery_info": {"exchange": "", "routing_key": self.queue},
        }
        body = {"body": "[[], {}, {}]", "content-type": "application/json", "content-encoding": "utf-8"}
        return json.dumps({**body, "headers": headers, "properties": properties})


class Broker:
    """Talks to Redis on a thread of its own, so that no caller ever waits for it."""

    def __init__(self, broker_url: str) -> None:
        self._url = broker_url
        self._app = celery_app(broker_url)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="broker")
        self._producer: Any = None
        self._failed_at = float("-inf")
        self._messages: list[Message] = []
        self._events: list[dict[str, Any]] = []
        self._checking: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        try:
            await asyncio.to_thread(check_broker, self._url)
        except Unavailable:  # The part starts all the same, since calls wait in Postgres.
            self._checking = asyncio.create_task(self._check_when_back())
        return self

    async def _check_when_back(self) -> None:
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            try:
                return await asyncio.to_thread(check_broker, self._url)
            except Invalid as refusal:
                log.error("broker_unusable", cause=str(refusal), effect="calls wait in Postgres")
                return None
            except Unavailable:
                continue

    async def __aexit__(self, *_: object) -> None:
        if self._checking:
            self._checking.cancel()
        self._flush_messages()
        self._flush_events()
        await asyncio.to_thread(self._thread.shutdown)

    def enqueue(self, *calls: Call) -> None:
        """Sends a message for each of these queued calls, the oldest first."""
        for call in sorted(calls, key=lambda call: call.id):
            assert call.lane and call.published_at
            self.enqueue_id(call.id, call.lane, call.published_at)

    def enqueue_id(self, call_id: UUID, queue: str, published_at: datetime) -> None:
        self.send(Message(call_id, queue, published_at.timestamp()))

    def send(self, message: Message) -> None:
        """Calls that shared a commit also share a trip to Redis."""
        if not self._messages:
            asyncio.get_running_loop().call_soon(self._flush_messages)
        self._messages.append(message)

    def show_in_flower(self, call: Call, event: str, **fields: Any) -> None:
        """Flower hears of calls rather than of deliveries, which may be duplicates or not happen at all."""
        if not self._events:
            asyncio.get_running_loop().call_later(EVENT_BATCH_SECONDS, self._flush_events)
        fields.update(
            type=f"task-{event}",
            uuid=str(call.id),
            name=call.skill,
            root_id=str(call.root_id),
            parent_id=call.parent_id and str(call.parent_id),
            retries=call.attempts - 1,
            hostname=call.worker,
            timestamp=time.time(),
            pid=os.getpid(),
        )
        self._events.append(fields)

    async def length(self, queue: str) -> int:
        def count(producer: Any) -> int:
            return int(producer.channel.client.llen(queue))

        self._flush_messages()
        return await asyncio.wrap_future(self._thread.submit(self._use_redis, count))

    def _flush_messages(self) -> None:
        messages, self._messages = self._messages, []

        def publish(producer: Any) -> None:
            for queue, some in groupby(messages, lambda message: message.queue):
                producer.channel.client.lpush(queue, *(message.envelope() for message in some))

        if messages:
            self._thread.submit(self._use_redis, publish)

    def _flush_events(self) -> None:
        events, self._events = self._events, []

        def send(producer: Any) -> None:
            exchange = get_exchange(producer.connection)
            producer.publish(
                events,
                exchange=exchange.name,
                routing_key="task.multi",
                serializer="json",
                declare=[exchange],
            )

        if events:
            self._thread.submit(self._use_redis, send)

    def _use_redis(self, operation: Callable[[Any], T]) -> T:
        # After a failure, drop what has piled up rather than wait for Redis once for each message.
        if time.monotonic() - self._failed_at > 0.5:
            try:
                if self._producer is None:
                    connection = self._app.connection_for_write()
                    self._producer = connection.Producer(connection.channel(), auto_declare=False)
                return operation(self._producer)
            except Exception as error:
                if time.monotonic() - self._failed_at > 30:
                    log.warning("broker_unreachable", cause=str(error), effect="calls wait in Postgres")
                self._producer = None
                self._failed_at = time.monotonic()
        raise Unavailable("Redis is not answering. Check SKILLYARD_BROKER_URL.")
