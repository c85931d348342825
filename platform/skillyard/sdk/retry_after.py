"""Reads HTTP's Retry-After header, for the client and for the runtimes that call web services."""

import time
from datetime import UTC
from email.utils import parsedate_to_datetime


def seconds_to_wait(header: str | None) -> float | None:
    """The header is a number of seconds or a date. None if it is neither."""
    if header is None:
        return None
    try:
        return max(float(header), 0)
    except ValueError:
        pass
    try:
        moment = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return None
    return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
