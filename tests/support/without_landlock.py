"""Runs a command as on a kernel that lacks Landlock: `python tests/support/without_landlock.py make test`.

A seccomp filter answers Landlock's system calls with ENOSYS, for the command and all that it starts.
"""

import ctypes
import errno
import os
import struct
import sys

WITHOUT_LANDLOCK = [sys.executable, "-P", __file__]

_FIRST_CALL, _LAST_CALL = 444, 446  # the same on every architecture
_LOAD, _JUMP_IF_ABOVE, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x25, 0x35, 0x06
_FAIL_WITH, _ALLOW = 0x0005_0000, 0x7FFF_0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2


def hide_landlock():
    instructions = [
        (_LOAD, 0, 0, 0),  # the system call's number
        (_JUMP_IF_AT_LEAST, 0, 2, _FIRST_CALL),
        (_JUMP_IF_ABOVE, 1, 0, _LAST_CALL),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    libc = ctypes.CDLL(None, use_errno=True)
    for call in [(_PR_SET_NO_NEW_PRIVS, 1, 0), (_PR_SET_SECCOMP, _FILTER_MODE, ctypes.addressof(program))]:
        if libc.prctl(*map(ctypes.c_ulong, (*call, 0, 0))):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    if sys.platform == "linux":
        hide_landlock()
    os.execvp(sys.argv[1], sys.argv[1:])
