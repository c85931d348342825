"""Structured logs: JSON lines, or readable ones on a terminal. They describe values and never hold them."""

import json
import logging
import sys

import structlog

from skillyard.common.settings import Settings

_KINDS = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_COUNTED_UP_TO = 16_384


def configure_logging(settings: Settings) -> None:
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    shared: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(sort_keys=False, exception_formatter=structlog.dev.plain_traceback)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer(ensure_ascii=False),
    ]
    structlog.configure(
        processors=shared,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *shared],
            foreign_pre_chain=[structlog.stdlib.add_logger_name],
        )
    )
    logging.basicConfig(handlers=[libraries], level=max(level, logging.WARNING), force=True)
    # The pool reports every failed connection, whereas `Database` logs an outage once.
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)


def shape(text: str | None) -> str | None:
    """The kind and size of a JSON text, as in "object of 2, 31 bytes"."""
    if text is None:
        return None
    kind = _KINDS.get(text[0], "number")
    if text[0] in "{[" and len(text) <= _COUNTED_UP_TO:
        kind = f"{kind} of {len(json.loads(text))}"
    return f"{kind}, {len(text.encode())} bytes"
