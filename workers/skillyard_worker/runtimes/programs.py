"""Runs a program to its end, feeding its input and bounding its output."""

import errno
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from skillyard.errors import Retry, SkillError
from skillyard_worker.runtimes import BadOutput, ToolFailed

_CHUNK_BYTES = 64 * 1024
_ERROR_BYTES = 64 * 1024
_POLL_SECONDS = 0.05


class Finished(NamedTuple):
    code: int
    stdout: bytes
    stderr: str  # its last whole lines; all of it goes to the attempt's log


def run_program(
    argv: Sequence[str], *, cwd: str, env: Mapping[str, str], stdin: str, max_bytes: int
) -> Finished:
    name = os.path.basename(argv[0])
    with _start(argv, cwd, env) as process:
        try:
            stdout, stderr = _exchange(process, stdin.encode(), max_bytes)
        except BaseException:
            process.kill()
            raise
        if len(stdout) > max_bytes:
            process.kill()
            raise BadOutput(f"{name} was stopped after it wrote more than {max_bytes:,} bytes. Ask for less.")
    if process.returncode < 0:
        raise ToolFailed(
            f"{name} was ended by signal {-process.returncode} ({signal.strsignal(-process.returncode)})."
        )
    if len(stderr) > _ERROR_BYTES:
        stderr = stderr.partition(b"\n")[2]
    return Finished(process.returncode, stdout, stderr.decode(errors="backslashreplace"))


def could_not_start(program: str, error: OSError) -> Retry:
    advice = {
        errno.ENOENT: " Install it on the worker, or correct its path.",
        errno.EACCES: " It must be executable, and outside the system's folders it needs execute.read_paths.",
        errno.ENOEXEC: " Start the script with a #! line, or name its interpreter first.",
    }.get(error.errno or 0, "")
    return Retry(f"{program} could not be started ({error.strerror}).{advice}")


def _start(argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    if any("\0" in text for text in (*argv, *env.values())):
        raise SkillError("An argument holds a NUL character, which no program can be given. Remove it.")
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env={**os.environ, **env}
        )
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise SkillError("The arguments are too long for a command line. Send less at a time.") from None
        if error.filename == cwd:
            raise Retry(f"The folder {cwd} cannot be entered ({error.strerror}).") from None
        raise could_not_start(argv[0], error) from None


def _exchange(process: subprocess.Popen[bytes], stdin: bytes, max_bytes: int) -> tuple[bytes, bytes]:
    """Unlike `communicate` it is bounded, and does not wait for a daemon that inherited the pipes."""
    assert process.stdin and process.stdout and process.stderr
    stdout, stderr, unsent = bytearray(), b"", memoryview(stdin)
    os.set_blocking(process.stdin.fileno(), False)
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdin, selectors.EVENT_WRITE)
        pipes.register(process.stdout, selectors.EVENT_READ)
        pipes.register(process.stderr, selectors.EVENT_READ)
        while pipes.get_map() and len(stdout) <= max_bytes:
            has_ended = process.poll() is not None
            if not (ready := pipes.select(0 if has_ended else _POLL_SECONDS)) and has_ended:
                break
            for pipe, _ in ready:
                if pipe.fileobj is process.stdin:
                    if not (unsent := _feed(pipe.fd, unsent)):
                        pipes.unregister(process.stdin)
                        process.stdin.close()
                elif not (data := os.read(pipe.fd, _CHUNK_BYTES)):
                    pipes.unregister(pipe.fileobj)
                elif pipe.fileobj is process.stdout:
                    stdout += data
                else:
                    sys.stderr.buffer.write(data)
                    stderr = (stderr + data)[-_ERROR_BYTES - 1 :]
    return bytes(stdout), stderr


def _feed(descriptor: int, unsent: memoryview) -> memoryview:
    try:
        return unsent[os.write(descriptor, unsent[:_CHUNK_BYTES]) :]
    except BrokenPipeError:  # It need not read all of its input.
        return unsent[:0]
