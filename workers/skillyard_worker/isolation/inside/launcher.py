"""Runs one command in the sandbox for `one_off.run_confined`, and outlives all that the command starts."""

import json
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

from skillyard_worker.isolation import kernel
from skillyard_worker.isolation.sandbox import guard
from skillyard_worker.isolation.sandbox.landlock import confine
from skillyard_worker.isolation.sandbox.shared_memory import SharedMemory
from skillyard_worker.isolation.watchdog.trees import kill_descendants


def main() -> NoReturn:
    plan, launcher = json.load(sys.stdin), os.getpid()
    kernel.adopt_orphans()
    shared, (connection, their_end) = SharedMemory(), socket.socketpair()
    if (child := os.fork()) == 0:
        kernel.die_with_parent(launcher)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        guard.enter(their_end.detach(), plan["guard"], plan["folder"])
        confine(plan["policy"], [plan["folder"]])
        os.execv(plan["command"][0], plan["command"])
    their_end.close()
    threading.Thread(target=guard.serve, args=(connection, child, shared), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        kill_descendants()
        shared.release()
    sys.exit(status if status >= 0 else 128 - status)
