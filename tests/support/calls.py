"""For tests that drive calls through a running stack."""

import textwrap
import time

from skillyard.testing.cluster import wait_until
from support.skills import write_skill


class Skills:
    """Skills added in a `with` block are published together at its end."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self._folders = (folder / f"pack{number}" for number in range(1000))

    def __enter__(self):
        self._folder = next(self._folders)
        return self

    def __exit__(self, error, *_):
        if error is None:
            self.cluster.publish(self._folder)

    def add(self, name, code, **manifest):
        write_skill(self._folder, name, code, **manifest)


class Ledger:
    """A folder outside the platform, where skills leave evidence and wait for the test's word."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.access = {"write_paths": [str(folder)]}

    def code(self, line=None, *, then="return arguments"):
        """A skill that notes `line` (an f-string), and `then` may `note(text)` and `wait_for(gate)`."""
        head = f"""
            import os, time
            from skillyard import CallFailed, Retry, SkillError

            def note(text):
                with open({str(self.folder / "lines")!r}, "a") as file:
                    file.write(f"{{text}}\\n")

            def is_open(gate):
                return os.path.exists(os.path.join({str(self.folder)!r}, gate))

            def wait_for(gate):
                while not is_open(gate):
                    time.sleep(0.01)

            def run(ctx, **arguments):
            """
        body = (f"note(f{line!r})\n" if line else "") + textwrap.dedent(then).strip("\n")
        return textwrap.dedent(head) + textwrap.indent(body, "    ")

    def lines(self):
        file = self.folder / "lines"
        return file.read_text().splitlines() if file.exists() else []

    def wait_for(self, line, times=1):
        wait_until(lambda: self.lines().count(line) >= times, timeout=90)

    def open(self, gate):
        (self.folder / gate).touch()


def submit(http, skill, arguments=None, **fields):
    reply = http.post("/v1/calls", json={"skill": skill, "arguments": arguments or {}, "wait": 60, **fields})
    assert "status" in reply.json(), reply.text
    return reply.json()


def start(http, skill, arguments=None, **fields):
    return submit(http, skill, arguments, wait=0, **fields)


def reread(http, call):
    return http.get(f"/v1/calls/{call['id']}").json()


def until_status(http, call, *statuses):
    return wait_until(lambda: (now := reread(http, call))["status"] in statuses and now, timeout=60)


def ended(http, call):
    return wait_until(lambda: (now := reread(http, call))["finished_at"] and now, timeout=60)


def outcome(call):
    return call["status"], call["error"] and call["error"]["code"]


def tree(http, call):
    return http.get(f"/v1/requests/{call['request_id']}").json()


def statuses(request, skill):
    return [outcome(call) for call in request["calls"] if call["skill"] == skill]


def until_past(moment):
    """For the few promises that are about time itself. `moment` is on the monotonic clock."""
    time.sleep(max(0, moment - time.monotonic()))
