"""Watching real processes from outside."""

import socket
from contextlib import contextmanager

import psutil


def is_alive(process):
    """A zombie does no work, and in a container nothing may ever collect it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def survivors(processes):
    return [process for process in processes if is_alive(process)]


def listening_hosts(pid):
    sockets = psutil.Process(pid).net_connections("all")
    return {each.laddr[0] for each in sockets if each.status == "LISTEN"} | {
        each.laddr for each in sockets if each.family == socket.AF_UNIX and each.laddr
    }


@contextmanager
def taken_port(port=0, *, listening=True):
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
        if listening:
            holder.listen()
        yield holder.getsockname()[1]
