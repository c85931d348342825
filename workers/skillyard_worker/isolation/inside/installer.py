"""Enters a sandbox and executes uv, because installing a package can run its build script."""

import os
import sys
from typing import NoReturn

from skillyard_worker.isolation import kernel
from skillyard_worker.isolation.inside.channel import Channel
from skillyard_worker.isolation.sandbox import guard
from skillyard_worker.isolation.sandbox.landlock import confine


def main() -> NoReturn:
    watchdog, guard_descriptor, descriptor = map(int, sys.argv[1:])
    kernel.lead_process_tree(watchdog)
    channel = Channel(descriptor)
    plan = channel.receive().message
    os.chdir(plan["folder"])
    guard.enter(guard_descriptor, plan["guard"], plan["folder"])
    if plan["policy"]:
        confine(plan["policy"], [plan["folder"]])
    os.execve(plan["command"][0], plan["command"], {**os.environ, **plan["variables"]})
