"""Loads the example packs' code, and serves the web APIs that they call."""

import json
import runpy
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from skillyard.common.shipped import shipped

SKILLS = shipped("skills")


@cache
def load(pack, file):
    """A file's names. Every pack calls its shared folder `lib`, so none may stay imported."""
    sys.path.insert(0, str(SKILLS / pack))
    try:
        return SimpleNamespace(**runpy.run_path(str(SKILLS / pack / file)))
    finally:
        sys.path.remove(str(SKILLS / pack))
        for name in [name for name in sys.modules if name.partition(".")[0] == "lib"]:
            del sys.modules[name]


def context(**secrets):
    return SimpleNamespace(call_id="call-1", user_id="maya", secret=secrets.get, require=lambda action: None)


@dataclass
class Received:
    path: str
    query: dict
    headers: dict
    body: bytes


@contextmanager
def web_api(answer):
    """`answer(received)` gives (status, JSON) or (status, JSON, headers), or None to hang up."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            received.append(Received(url.path, dict(parse_qsl(url.query)), dict(self.headers), body))
            if reply := answer(received[-1]):
                status, value, *headers = reply
                self.send_response(status)
                for header in dict(*headers).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", received=received)
        finally:
            server.shutdown()


def open_meteo(received):
    """Replies in the shapes that Open-Meteo documents."""
    if received.path == "/v1/search":
        places = [
            {"name": "Portland", "latitude": 45.5, "longitude": -122.7, "admin1": "Oregon"},
            {"name": "Portland", "latitude": 43.7, "longitude": -70.3, "admin1": "Maine"},
        ]
        results = [place | {"country": "United States"} for place in places]
        return 200, {"generationtime_ms": 0.7} | (
            {"results": results} if received.query["name"] == "Portland" else {}
        )
    daily = {
        "time": ["2027-01-06", "2027-01-07", "2027-01-08", "2027-01-09"],
        "weather_code": [0, 63, 73, None],
        "temperature_2m_min": [6.5, 5.0, -2.1, None],
        "temperature_2m_max": [12.0, 9.4, 1.0, None],
        "precipitation_sum": [0.0, 11.2, 4.0, None],
        "precipitation_probability_max": [3, 90, 70, None],
        "wind_speed_10m_max": [9.0, 22.3, 45.0, None],
        "uv_index_max": [1.2, 0.4, None, None],
    }
    days = int(received.query["forecast_days"])
    return 200, {
        "daily": {name: daily[name][:days] for name in ["time", *received.query["daily"].split(",")]}
    }
