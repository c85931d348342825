"""Runs a reply's tool calls, and asks the person about each that needs approval."""

from typing import Any
from uuid import uuid4

from terminal import decide

from skillyard import Client
from skillyard.client import Request


def run_with_approvals(client: Client, turn: Request, reply: Any) -> list[Any]:
    key = str(uuid4())
    # Sent again with its key, a batch runs nothing twice, and gives its calls' outcomes as they now are.
    while results := turn.run(reply, idempotency_key=key):
        waiting = client.calls(request_id=turn.id, status="awaiting_approval")
        if not waiting:
            break
        for call in reversed(waiting):
            decide(client, call)
    return results
