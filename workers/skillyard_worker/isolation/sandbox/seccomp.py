"""Seccomp filters, and the notifications by which another process answers the system calls that they suspend."""

import ctypes
import errno
import fcntl
import os
import select
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from skillyard_worker.isolation.kernel import LINUX, checked, drop_privileges, syscall

# Each call's number on x86-64 and on ARM64, which lacks the older calls.
_TABLE = """
    connect 42 203          sendto 44 206           sendmsg 46 211          sendmmsg 307 269
    open 2 -                creat 85 -              openat 257 56           openat2 437 437
    mknod 133 -             mknodat 259 33          link 86 -               linkat 265 37
    rename 82 -             renameat 264 38         renameat2 316 276
    chmod 90 -              fchmod 91 52            fchmodat 268 53         fchmodat2 452 452
    chown 92 -              fchown 93 55            lchown 94 -             fchownat 260 54
    utime 132 -             utimes 235 -            futimesat 261 -         utimensat 280 88
    setxattr 188 5          lsetxattr 189 6         fsetxattr 190 7         setxattrat 463 463
    removexattr 197 14      lremovexattr 198 15     fremovexattr 199 16     removexattrat 466 466
    file_setattr 469 469    ioctl 16 29             prctl 157 167           seccomp 317 277
    prlimit64 302 261       setpriority 141 140     ioprio_set 251 30       io_uring_setup 425 425
    sched_setparam 142 118  sched_setattr 314 274   sched_setaffinity 203 122
    sched_setscheduler 144 119                      mq_open 240 180         mq_unlink 241 181
    shmget 29 194           shmat 30 196            shmctl 31 195
    semget 64 190           semop 65 193            semctl 66 191           semtimedop 220 192
    msgget 68 186           msgsnd 69 189           msgrcv 70 188           msgctl 71 187
""".split()  # noqa: SIM905
_MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}
_COLUMN, _ARCHITECTURE = _MACHINES.get(os.uname().machine, (1, 0))
NUMBERS = {name: int(n) for name, n in zip(_TABLE[::3], _TABLE[_COLUMN::3], strict=True) if n != "-"}
_NAMES = {number: name for name, number in NUMBERS.items()}

_LOAD, _RETURN, EQUALS, _AT_LEAST, HAS_BITS = 0x20, 0x06, 0x15, 0x35, 0x45  # BPF instructions
_ALLOW, NOTIFY, FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000  # FAIL is joined with an errno
_X32_CALLS = 0x40000000
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE = 1, 8, 32, 1
_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x80082102, 0x40082104
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_PATH_MAX = 4096


class ArgumentTest(NamedTuple):
    """A test of one half of an argument, since a filter reads 32 bits at a time."""

    argument: int
    operator: int
    value: int = 0xFFFFFFFF
    upper_half: bool = False


class Rule(NamedTuple):
    action: int
    tests: Sequence[ArgumentTest] = ()  # the action is taken if any passes, or if there is none


@cache
def is_available() -> bool:
    if not (LINUX and _ARCHITECTURE and struct.calcsize("P") == 8):
        return False
    with suppress(OSError):
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > 1:
            return False  # not even an ancestor may read a process's memory
    try:
        with ThreadPoolExecutor(1) as thread:  # the trial's filter ends with this thread
            os.close(thread.submit(install, []).result())
    except OSError:
        return False
    return True


def install(rules: Sequence[tuple[str, Rule]]) -> int:
    """Filters this thread and all that it starts. Returns the descriptor on which notifications arrive."""
    drop_privileges()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _compile(rules)))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    # Since Linux 5.19, a signal need not interrupt a call that is being answered.
    listener = syscall(NUMBERS["seccomp"], _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, program)
    if listener < 0:
        listener = syscall(NUMBERS["seccomp"], _SET_MODE_FILTER, _NEW_LISTENER, program)
    return checked(listener)


def _compile(rules: Sequence[tuple[str, Rule]]) -> Iterator[tuple[int, int, int, int]]:
    """Each instruction is (operator, steps to skip if true, steps to skip if false, value)."""
    # A 32-bit program numbers its calls differently, so no rule would apply to it.
    unknown = (_RETURN, 0, 0, FAIL | errno.ENOSYS)
    yield from [(_LOAD, 0, 0, 4), (EQUALS, 1, 0, _ARCHITECTURE), unknown]
    yield from [(_LOAD, 0, 0, 0), (_AT_LEAST, 0, 1, _X32_CALLS), unknown]
    for name, (action, tests) in rules:
        if name not in NUMBERS:
            continue
        body = []
        for test in tests:
            offset = 16 + 8 * test.argument + 4 * test.upper_half
            body += [(_LOAD, 0, 0, offset), (test.operator, 0, 1, test.value), (_RETURN, 0, 0, action)]
        body.append((_LOAD, 0, 0, 0) if tests else (_RETURN, 0, 0, action))
        yield from [(EQUALS, 0, len(body), NUMBERS[name]), *body]
    yield _RETURN, 0, 0, _ALLOW


class Syscall:
    """A system call that waits for its answer. `pid` is the calling thread's."""

    def __init__(self, listener: int, notification: bytearray) -> None:
        self._listener = listener
        self._id, self.pid, _, number, _, _, *self.arguments = _NOTIFICATION.unpack(notification)
        self.name = _NAMES[number]

    def integer(self, argument: int) -> int:
        return ctypes.c_int(self.arguments[argument]).value

    def read(self, address: int, size: int) -> bytes:
        data = self._read_up_to(address, size) if size else b""
        if len(data) < size:
            raise failure(errno.EFAULT)
        return data

    def text(self, argument: int) -> str:
        text, end, _ = self._read_up_to(self.arguments[argument], _PATH_MAX).partition(b"\0")
        if not end:
            raise failure(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def path(self, folder: int | None, path: int | None) -> str:
        """The file that these two arguments name, as a path that means the same in this process."""
        text = "" if path is None or not self.arguments[path] else self.text(path)
        for own in ("/proc/self/", "/proc/thread-self/"):
            if text.startswith(own):
                return f"/proc/{self.pid}/{text.removeprefix(own)}"
        descriptor = -1 if folder is None else self.integer(folder)
        start = f"/proc/{self.pid}/fd/{descriptor}" if descriptor >= 0 else f"/proc/{self.pid}/cwd"
        return os.path.join(start, text) if text else start

    def check_waiting(self) -> None:
        """Raises if the caller is gone, in which case its pid may be another process's by now."""
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))

    def answer(self, result: int | None, error: int = 0) -> None:
        """With no result, the kernel carries the call out."""
        response = _RESPONSE.pack(self._id, result or 0, -error, _CONTINUE if result is None else 0)
        with suppress(FileNotFoundError):  # the caller was killed or interrupted
            fcntl.ioctl(self._listener, _SEND, response)

    def _read_up_to(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            raise failure(errno.EFAULT) from None
        finally:
            os.close(memory)


def notifications(listener: int) -> Iterator[Syscall]:
    """Ends when no process is left under the filter."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, 1)  # since Linux 6.6: switch to the other side without a wait
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] & select.POLLIN:
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, notification)
        except (FileNotFoundError, InterruptedError):
            continue
        yield Syscall(listener, notification)


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))
