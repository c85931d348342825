"""The http runtime: one request from a template, and its reply as a result."""

from contextlib import suppress
from typing import Any

from skillyard.sdk.context import Context
from skillyard_worker.runtimes import Entry, media
from skillyard_worker.runtimes.http_replies import Reply, Sender
from skillyard_worker.runtimes.http_requests import build_request
from skillyard_worker.runtimes.tools import Tool, read_json


def load(bundle: str, manifest: dict[str, Any]) -> Entry:
    return Http(bundle, manifest)


class Http(Tool):
    def __init__(self, bundle: str, manifest: dict[str, Any]) -> None:
        super().__init__(bundle, manifest)
        self._sender = Sender()  # It connects on first use, so runners forked from here share no socket.

    def run(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        values = self.values(ctx, arguments)
        reply = self._sender.send(
            build_request(self.execute, values),
            values,
            deadline=ctx.deadline.timestamp(),
            max_bytes=self.execute["max_output_bytes"],
            has_effects=self.effects != "none",
            hosts=self.execute["hosts"] or None,
        )
        return result_of(reply)


def result_of(reply: Reply) -> Any:
    """The request has succeeded, so a body that is not what it claims to be is passed on as it is."""
    if not reply.body:
        return None
    if reply.media_type.endswith(("/json", "+json")):
        with suppress(ValueError):
            return read_json(reply.body)
    if reply.media_type.startswith("text/") or reply.media_type.endswith(("json", "xml")):
        return reply.body.decode(reply.charset, errors="backslashreplace").removeprefix("\ufeff")
    is_media = reply.media_type.startswith(("image/", "audio/", "application/pdf"))
    if not is_media and (text := media.as_text(reply.body)) is not None:
        return text
    return media.as_content(reply.body, "reply", reply.media_type)
