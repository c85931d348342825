"""A template: enters the sandbox, imports one version of a skill, and then does nothing but fork runners."""

import _thread
import faulthandler
import gc
import os
import resource
import site
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from skillyard_worker.isolation import kernel
from skillyard_worker.isolation.inside import failures
from skillyard_worker.isolation.inside.channel import Channel
from skillyard_worker.isolation.inside.runner import JobLoop, has_children, move_into
from skillyard_worker.isolation.sandbox import guard
from skillyard_worker.isolation.sandbox.landlock import confine
from skillyard_worker.isolation.wire import FORK, LOADING, ORDER, Frame
from skillyard_worker.runtimes import Entry, add_after_stdlib, load_entry

Plan = dict[str, Any]


def main() -> NoReturn:
    watchdog, guard_descriptor, channel_descriptor, orders_descriptor = map(int, sys.argv[1:])
    del sys.argv[1:]
    kernel.lead_process_tree(watchdog)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    kernel.volunteer_for_oom_killer()
    faulthandler.enable()
    channel, orders = Channel(channel_descriptor), socket.socket(fileno=orders_descriptor)
    orders.set_inheritable(False)
    orders.setblocking(True)
    plan = channel.receive().message
    guard.enter(guard_descriptor, plan["guard"], plan["folder"])
    if plan["policy"]:
        confine(plan["policy"], [plan["folder"]])
    _use_environment(plan["environment"])

    entry, before = None, _open_files()
    if plan["preload"]:
        entry = _load(channel, plan, plan["import_folder"])
    forkable = not (_has_threads() or has_children() or _open_files() != before)
    kernel.adopt_orphans(False)  # a dead runner's orphans must be reparented to the watchdog
    gc.freeze()  # or each runner's first collection would copy every page
    channel.send(Frame(LOADING, {"forkable": forkable}))
    _fork_on_order(orders, channel, plan, entry)


def _open_files() -> set[str]:
    return set(os.listdir("/proc/self/fd" if kernel.LINUX else "/dev/fd"))


def _has_threads() -> bool:
    """Counts native libraries' threads too, since a fork would lose them as well."""
    return len(os.listdir("/proc/self/task")) > 1 if kernel.LINUX else _thread._count() > 0


def _use_environment(folder: str | None) -> None:
    """The skill's requirements come before the platform's own packages, in its subprocesses too."""
    programs = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
    if folder:
        add_after_stdlib(folder)
        site.addsitedir(folder)
        os.environ["PYTHONPATH"] = folder
        programs.insert(0, os.path.join(folder, "bin"))
    os.environ["PATH"] = os.pathsep.join(programs)


def _load(channel: Channel, plan: Plan, folder: str) -> Entry:
    move_into(folder)
    try:
        entry = load_entry(plan["bundle"], plan["manifest"])
    except BaseException as error:
        channel.send(Frame(LOADING, {"report": failures.describe_load(error, plan["policy"])}))
        os._exit(1)
    if entry.is_async:
        import skillyard_worker.isolation.inside.eventloop  # noqa: F401  (once here, not in each runner)
    return entry


def _fork_on_order(orders: socket.socket, channel: Channel, plan: Plan, entry: Entry | None) -> NoReturn:
    template = os.getpid()
    while True:
        order, descriptors, _, _ = socket.recv_fds(orders, ORDER.size, 2)
        if not order:
            os._exit(0)
        with suppress(OSError):  # a failed fork closes the new channel, and the worker reports that
            if (pid := ORDER.unpack(order)[0]) != FORK:
                # Reaped only when told: until then the pid is not reused, and the watchdog can read its status.
                os.waitpid(pid, os.WNOHANG)
            elif os.fork() == 0:
                try:
                    orders.close()
                    channel.close()
                    _become_runner(template, plan, entry, *descriptors)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)


def _become_runner(template: int, plan: Plan, entry: Entry | None, log: int, descriptor: int) -> NoReturn:
    kernel.lead_process_tree(template)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    channel = Channel(descriptor)
    channel.send(Frame(LOADING, {"pid": os.getpid()}))
    folders = channel.receive().message  # comes once the watchdog has been told of this process
    if plan["policy"]:
        confine(plan["policy"], [folders["own_folder"], folders["import_folder"]])
    entry = entry or _load(channel, plan, folders["import_folder"])
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # unlike `random`, it would repeat the same numbers in every fork
    runner = JobLoop(channel, entry, plan, folders["scratch"])
    channel.send(Frame(LOADING, {}))
    runner.serve()
