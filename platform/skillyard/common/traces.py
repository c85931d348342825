"""One trace a request and one span a call.

A call may pass through several processes, so its span is not held open in any of them. Its ids follow from
the record, and whoever ends the call exports the whole span.

A call's record holds its parent span in the fixed-width form of a `traceparent`. At the top of a trace that
span's id is zero, which OpenTelemetry's propagator neither reads nor writes, so it is used only for headers.
"""

import asyncio
import os
import secrets
import threading
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from uuid import UUID

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

FLUSH_SECONDS = 2

_PROPAGATOR = TraceContextTextMapPropagator()


def trace_id_of(traceparent: str) -> str:
    return traceparent[3:35]


def under(traceparent: str, call_id: UUID) -> str:
    """The `traceparent` for the children of a call, given the call's own."""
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

    def begin(self, header: str | None) -> str:
        """The `traceparent` to record for a root call: the caller's span if `header` is valid, else a new trace."""
        context = _PROPAGATOR.extract({"traceparent": header} if header else {})
        caller = get_current_span(context).get_span_context()
        trace_id = caller.trace_id or secrets.randbits(128)
        decision = self._sampler.should_sample(context, trace_id, "execute_tool").decision
        return f"00-{trace_id:032x}-{caller.span_id:016x}-{decision == Decision.RECORD_AND_SAMPLE:02x}"

    def export(
        self,
        traceparent: str,
        call_id: UUID,
        name: str,
        period: tuple[datetime, datetime],
        attributes: Mapping[str, str | int | bool | None],
        error_type: str | None,
    ) -> None:
        if self._processor is None or not traceparent.endswith("-01"):
            return
        trace_id, parent_id = (int(part, 16) for part in traceparent.split("-")[1:3])
        in_trace = partial(SpanContext, trace_id, is_remote=True, trace_flags=TraceFlags(TraceFlags.SAMPLED))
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
            context=in_trace(int(call_id.hex[16:], 16)),
            parent=in_trace(parent_id) if parent_id else None,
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
