"""A webhook's receiver, which checks every signature with the Standard Webhooks library."""

import base64
import secrets
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from standardwebhooks import Webhook

from skillyard.testing.cluster import wait_until


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
        self.url = f"http://127.0.0.1:{self.server_port}/hook?token=in-the-url"
        self.env = {"SKILLYARD_WEBHOOK_URL": self.url, "SKILLYARD_WEBHOOK_SECRET": self.secret}
        self.status = 204
        self.taken, self.refused = [], []
        Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def about(self, subject):
        return [message for message in self.taken if message["data"]["subject"] == subject]

    def until(self, subject, count):
        return wait_until(lambda: len(found := self.about(subject)) >= count and found, timeout=60)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        message = Webhook(server.secret).verify(body, dict(self.headers))
        status = server.status
        (server.taken if status == 204 else server.refused).append(
            message | {"id": self.headers["webhook-id"]}
        )
        self.send_response_only(status)
        self.end_headers()
