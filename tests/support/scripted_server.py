"""An HTTP server that answers as a test tells it to, for the faults that a healthy stack never shows."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = object()


@dataclass
class Received:
    method: str
    path: str
    headers: Message
    body: object
    port: int


@contextmanager
def scripted_server(answer):
    """`answer(request)` gives HANG_UP or (status, JSON or bytes[, headers]). Yields (url, requests)."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            text = self.rfile.read(int(self.headers.get("content-length", 0)))
            body = json.loads(text) if text else None
            request = Received(self.command, self.path, self.headers, body, self.client_address[1])
            received.append(request)
            reply = answer(request)
            if reply is HANG_UP:
                self.close_connection = True
            else:
                self.reply(*reply)

        do_POST = do_GET

        def reply(self, status, body, headers=None):
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"content-length": len(content), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


def in_turn(*replies):
    """Gives these replies in order, and then the last one again."""
    left = list(replies)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]
