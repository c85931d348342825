"""Celery and Redis. A message only nudges a worker to claim a call, so losing or repeating one is harmless."""

import asyncio
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, Self, TypeVar
from uuid import UUID

import structlog
from celery import Celery
from celery.events import get_exchange
from kombu.transport import redis

from skillyard.calls.records import Call
from skillyard.errors import Invalid, Unavailable

T = TypeVar("T")

TASK = "skillyard.run"
EVENT_BATCH_SECONDS = 0.1

log = structlog.get_logger()


class _Channel(redis.Channel):
    # The reconciler replaces what a lost worker held. Kombu's own way costs two writes a message, and
    # stops the whole worker when it runs just after Redis has gone away.
    ack_emulation = False
    do_restore = False


class Transport(redis.Transport):
    Channel = _Channel


def celery_app(broker_url: str) -> Celery:
    if not broker_url.startswith(("redis://", "rediss://")):
        raise Invalid("SKILLYARD_BROKER_URL must look like redis://:PASSWORD@HOST:6379/0.")
    app = Celery("skillyard", set_as_current=False, fixups=[])
    app.conf.update(
        # These two outrank CELERY_BROKER_URL, which may be meant for another application.
        broker_read_url=broker_url,
        broker_write_url=broker_url,
        broker_url=broker_url,
        broker_transport=f"{__name__}:Transport",
        broker_transport_options={
            "socket_timeout": 3,
            "socket_connect_timeout": 3,
            "socket_keepalive": True,
            "priority_steps": [0],
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        task_default_queue="default",
        task_ignore_result=True,
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_disable_rate_limits=True,
    )
    return app


def lanes_of(queue: str) -> tuple[str, str]:
    """Workers take turns between a queue's two lanes, so a flood in the second cannot hold up the first."""
    return queue, f"{queue}.bulk"


class Broker:
    """Talks to Redis on a thread of its own, so that no caller ever waits for it."""

    def __init__(self, broker_url: str) -> None:
        self._app = celery_app(broker_url)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="broker")
        self._producer: Any = None
        self._failed_at = float("-inf")
        self._events: list[dict[str, Any]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._flush_events()
        await asyncio.to_thread(self._thread.shutdown)

    def publish(self, call: Call) -> None:
        assert call.lane and call.published_at
        self.nudge(call.id, call.lane, call.published_at)

    def nudge(self, call_id: UUID, lane: str, published_at: datetime) -> None:
        def send(producer: Any) -> None:
            headers = {
                "lang": "py",
                "task": TASK,
                "id": str(call_id),
                "published_at": published_at.timestamp(),
            }
            producer.publish(([], {}, {}), exchange="", routing_key=lane, serializer="json", headers=headers)

        self._thread.submit(self._use_redis, send)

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

    async def oldest_message(self, lane: str) -> float | None:
        """When the next message in `lane` was published, or None if it is empty."""

        def peek(producer: Any) -> float | None:
            with producer.channel.conn_or_acquire() as client:
                message = client.lindex(lane, -1)
            return float(json.loads(message)["headers"].get("published_at", 0)) if message else None

        return await asyncio.wrap_future(self._thread.submit(self._use_redis, peek))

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
