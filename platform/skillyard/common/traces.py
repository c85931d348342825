"""One trace a request and one span a call.

A call may pass through several processes, so its span is not held open in any of them. Its ids follow from
the record, and whoever ends the call exports the whole span.

A call's record holds its parent span in the fixed-width form of a `traceparent`. At the top of a trace that
span's id is zero, which OpenTelemetry's propagator neither reads nor writes, so it is used only for headers.
If the caller sent a `tracestate`, it follows after a space, and so goes wherever the `traceparent` does.
"""

import asyncio
import json
import os
import secrets
import threading
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    TraceState,
    get_current_span,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from skillyard.sdk.jsonvalues import storable

FLUSH_SECONDS = 2
MAX_TRACESTATE = 512

_PROPAGATOR = TraceContextTextMapPropagator()


def trace_id_of(traceparent: str) -> str:
    return traceparent[3:35]


def given_in(carrier: Mapping[str, Any]) -> str | None:
    """The caller's `traceparent` and `tracestate`, from headers or from MCP's `_meta`. `Traces.begin` checks them."""
    if not isinstance(traceparent := carrier.get("traceparent"), str):
        return None
    states = carrier.getlist("tracestate") if hasattr(carrier, "getlist") else [carrier.get("tracestate")]
    state = ",".join(one for one in states if isinstance(one, str))
    # `_meta` may be of any size, and the standard allows 32 entries of 513 characters.
    return f"{traceparent.strip()[:256]} {state if len(state) <= 32 * 514 else ''}".rstrip()


def as_headers(traceparent: str) -> dict[str, str]:
    parent, _, state = traceparent.partition(" ")
    return {"traceparent": parent, "tracestate": state} if state else {"traceparent": parent}


def origin(tool_call_id: str | None, of_protocol: Mapping[str, object] | None = None) -> str | None:
    """The span's attributes that come from the model and the protocol, as JSON to keep until the call ends."""
    given = {"gen_ai.tool.call.id": tool_call_id, **(of_protocol or {})}
    known = {name: storable(str(value)[:256]) for name, value in given.items() if value not in (None, "")}
    return json.dumps(known) if known else None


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
        self._processor = _processor()
        # Skills' own spans have a queue to themselves, so that a flood of them pushes out no call's span.
        self._skills_processor: BatchSpanProcessor | None = None

    def begin(self, given: str | None) -> str:
        """What to record for a root call: the caller's span if what it gave is valid, and else a new trace."""
        context = _PROPAGATOR.extract(as_headers(given)) if given else Context()
        caller = get_current_span(context).get_span_context()
        trace_id = caller.trace_id or secrets.randbits(128)
        decision = self._sampler.should_sample(context, trace_id, "execute_tool").decision
        traceparent = f"00-{trace_id:032x}-{caller.span_id:016x}-{decision == Decision.RECORD_AND_SAMPLE:02x}"
        entries = [f"{name}={value}" for name, value in caller.trace_state.items()]
        while len(state := ",".join(entries)) > MAX_TRACESTATE:
            # As the W3C's standard has it: first long entries, and then those at the end.
            entries.remove(next((one for one in reversed(entries) if len(one) > 128), entries[-1]))
        return f"{traceparent} {state}" if state else traceparent

    def export(
        self,
        traceparent: str,
        call_id: UUID,
        name: str,
        period: tuple[datetime, datetime],
        attributes: Mapping[str, str | int | bool | None],
        error_type: str | None,
    ) -> None:
        if self._processor is None:
            return
        start, end = (round(moment.timestamp() * 1e6) * 1000 for moment in period)
        named = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": str(call_id),  # unless a model gave the call an id, which `attributes` has
            "skillyard.call.id": str(call_id),
            "error.type": error_type,
            **attributes,
        }
        ids = int(call_id.hex[16:], 16), int(traceparent[36:52], 16)
        self.export_span(
            traceparent, f"execute_tool {name}", ids, (start, end), named, failed=bool(error_type)
        )

    def export_span(
        self,
        traceparent: str,
        name: str,
        ids: tuple[int, int],
        nanoseconds: tuple[int, int],
        attributes: Mapping[str, Any],
        *,
        failed: bool,
        kind: SpanKind = SpanKind.INTERNAL,
        is_from_skill: bool = False,
    ) -> None:
        """`ids` are the span's and its parent's."""
        if self._processor is None or traceparent[53:55] != "01":
            return
        in_trace = partial(
            SpanContext,
            int(trace_id_of(traceparent), 16),
            is_remote=True,
            trace_flags=TraceFlags(TraceFlags.SAMPLED),
            trace_state=TraceState.from_header([traceparent[56:]]),
        )
        span = ReadableSpan(
            name,
            context=in_trace(ids[0]),
            parent=in_trace(ids[1]) if ids[1] else None,
            resource=self._resource,
            attributes={key: value for key, value in attributes.items() if value is not None},
            kind=kind,
            status=Status(StatusCode.ERROR, str(attributes.get("error.type") or "")) if failed else Status(),
            start_time=nanoseconds[0],
            end_time=nanoseconds[1],
            instrumentation_scope=self._scope,
        )
        if is_from_skill:
            self._skills_processor = self._skills_processor or _processor()
        if processor := self._skills_processor if is_from_skill else self._processor:
            processor.on_end(span)

    async def flush(self) -> None:
        """Send what is left, without letting a dead collector hold up a shutdown."""
        processors = filter(None, (self._processor, self._skills_processor))
        senders = [threading.Thread(target=one.shutdown, daemon=True) for one in processors]
        for sender in senders:
            sender.start()
        await asyncio.gather(*(asyncio.to_thread(sender.join, FLUSH_SECONDS) for sender in senders))


def _processor() -> BatchSpanProcessor | None:
    return BatchSpanProcessor(exporter) if (exporter := _exporter()) else None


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
