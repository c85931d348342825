"""One trace a request and one span a call.

A call may pass through several processes, so its span is not held open in any of them. Its ids follow from
the record, and whoever ends the call exports the whole span.
"""

import asyncio
import os
import re
import secrets
import threading
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple, Self
from uuid import UUID

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    Status,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

FLUSH_SECONDS = 2

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")


class Place(NamedTuple):
    """Where a span hangs in a trace. `span_id` is 0 at the top."""

    trace_id: int
    span_id: int
    sampled: bool

    @classmethod
    def parse(cls, traceparent: str | None) -> Self | None:
        if match := _TRACEPARENT.fullmatch(traceparent or ""):
            return cls(int(match[1], 16), int(match[2], 16), bool(int(match[3], 16) & 1))
        return None

    def context(self) -> SpanContext:
        return SpanContext(self.trace_id, self.span_id, is_remote=True, trace_flags=TraceFlags(self.sampled))

    def __str__(self) -> str:
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.sampled:02x}"


def trace_id_of(traceparent: str) -> str:
    return traceparent[3:35]


def under(traceparent: str, call_id: UUID) -> str:
    """The place of the children of the call that is at `traceparent`."""
    return f"{traceparent[:36]}{call_id.hex[16:]}{traceparent[52:]}"


class Traces:
    def __init__(self) -> None:
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        self._resource = Resource.create()
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": "skillyard"}))
        self._scope = InstrumentationScope("skillyard")
        exporter = _exporter()
        self._processor = BatchSpanProcessor(exporter) if exporter else None

    def begin(self, traceparent: str | None) -> str:
        """The place of a root call: under the caller's span, or at the top of a new trace."""
        caller = Place.parse(traceparent)
        place = caller or Place(secrets.randbits(128), 0, False)
        context = set_span_in_context(NonRecordingSpan(caller.context())) if caller else None
        decision = self._sampler.should_sample(context, place.trace_id, "execute_tool").decision
        return str(place._replace(sampled=decision == Decision.RECORD_AND_SAMPLE))

    def export(
        self,
        traceparent: str,
        call_id: UUID,
        name: str,
        period: tuple[datetime, datetime],
        attributes: Mapping[str, str | int | bool | None],
        error_type: str | None,
    ) -> None:
        if self._processor is None or not (parent := Place.parse(traceparent)) or not parent.sampled:
            return
        start, end = (round(moment.timestamp() * 1e6) * 1000 for moment in period)
        named = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": str(call_id),
            "error.type": error_type,
            **attributes,
        }
        span = ReadableSpan(
            f"execute_tool {name}",
            context=parent._replace(span_id=int(call_id.hex[16:], 16)).context(),
            parent=parent.context() if parent.span_id else None,
            resource=self._resource,
            attributes={key: value for key, value in named.items() if value is not None},
            status=Status(StatusCode.ERROR, error_type) if error_type else Status(),
            start_time=start,
            end_time=end,
            instrumentation_scope=self._scope,
        )
        self._processor.on_end(span)

    async def flush(self) -> None:
        """Send what is left, without letting a dead collector hold up a shutdown."""
        if self._processor:
            sender = threading.Thread(target=self._processor.shutdown, daemon=True)
            sender.start()
            await asyncio.to_thread(sender.join, FLUSH_SECONDS)


def _exporter() -> SpanExporter | None:
    def setting(name: str) -> str:
        return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}", "")

    chosen = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if setting("ENDPOINT") else "none")
    if "otlp" not in chosen or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    # Imported here because each is slow to load, and most stacks need neither.
    if (setting("PROTOCOL") or ("http" if ":4318" in setting("ENDPOINT") else "grpc")) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
