"""`make conformance`: the official MCP suite against a real stack. It needs Node 22 or newer on the PATH."""

import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx2
import uvicorn
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import StreamingResponse

from skillyard.testing.cluster import Cluster, Servers

SUITE = ["npx", "--yes", "@modelcontextprotocol/conformance@0.2.0-alpha.12", "server"]
BOTH = [
    "tools-list",
    "tools-call-simple-text",
    "tools-call-image",
    "tools-call-audio",
    "tools-call-embedded-resource",
    "tools-call-mixed-content",
    "tools-call-error",
    "tools-call-with-progress",
    "dns-rebinding-protection",
    "server-sse-multiple-streams",
]
SCENARIOS = {
    "2025-11-25": ["server-initialize", "ping", *BOTH],
    "2026-07-28": [*BOTH, "http-header-validation"],
}


@contextmanager
def proxy_with_key(cluster):
    """The suite cannot send a key. Everything else, Host and Origin included, passes as it came."""
    upstream = httpx2.AsyncHTTPTransport()

    async def forward(scope, receive, send):
        request = Request(scope, receive)
        headers = [(name, value) for name, value in scope["headers"] if name != b"transfer-encoding"]
        headers.append((b"authorization", f"Bearer {cluster.api_key}".encode()))
        sent = httpx2.Request(
            request.method, f"{cluster.url}/mcp", headers=headers, content=await request.body()
        )
        reply = await upstream.handle_async_request(sent)
        kept = {
            name: value for name, value in reply.headers.items() if name not in ("transfer-encoding", "date")
        }
        response = StreamingResponse(
            reply.aiter_raw(), reply.status_code, kept, background=BackgroundTask(reply.aclose)
        )
        await response(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    config = uvicorn.Config(forward, log_level="critical", lifespan="off", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    serving = threading.Thread(target=server.run, args=([listener],))
    serving.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    finally:
        server.should_exit = True
        serving.join()


def passes(url, revision, scenario, folder):
    command = [*SUITE, "--url", url, "--spec-version", revision, "--scenario", scenario]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    tally = next((line for line in done.stdout.splitlines() if line.startswith("Passed:")), "")
    passed = done.returncode == 0 and tally and not tally.startswith("Passed: 0/")
    print(f"{'pass' if passed else 'FAIL'}  {revision}  {scenario:32}{tally}", flush=True)
    if not passed:
        print(done.stdout, done.stderr)
    return bool(passed)


def main(named):
    if not shutil.which("npx"):
        sys.exit("The conformance suite needs Node 22 or newer: put its `npx` on the PATH.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with Servers(folder / "servers") as servers, Cluster(servers, folder / "cluster") as cluster:
            cluster.start_orchestrator(skills=Path(__file__).resolve().parent / "skills")
            cluster.start_worker()
            with proxy_with_key(cluster) as url:
                runs = [(revision, one) for revision, all_ in SCENARIOS.items() for one in named or all_]
                results = [passes(url, revision, scenario, folder) for revision, scenario in runs]
    print(f"{sum(results)} of {len(results)} scenarios passed.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main(sys.argv[1:])
