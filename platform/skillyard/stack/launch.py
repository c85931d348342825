"""Prepares a process of the stack, and executes it: `launch.py PARENT_PID SIGNAL FOLDER COMMAND...`.

The part gets SIGNAL when its parent dies. Where FOLDER is not empty, the command refuses to run as root and
must own that folder. This is a script because such steps are unsafe between `fork` and `exec` in a parent
with threads; it imports only the standard library, to start fast.
"""

import ctypes
import os
import sys

PR_SET_PDEATHSIG = 1
PR_SET_SECUREBITS = 28
PR_CAP_AMBIENT = 47
PR_CAP_AMBIENT_RAISE = 2
SECBIT_NO_SETUID_FIXUP = 1 << 2
CAPABILITY_VERSION_3 = 0x20080522
CAP_DAC_OVERRIDE = 1
CLONE_NEWUSER = 0x10000000
NOBODY = 65534

libc = ctypes.CDLL(None, use_errno=True)


def main(parent: str, death_signal: str, folder: str, *command: str) -> None:
    if folder and os.geteuid() == 0:
        leave_root(folder)
    if sys.platform == "linux":
        # After any change of user, which would clear it.
        prctl(PR_SET_PDEATHSIG, int(death_signal))
    if os.getppid() == int(parent):
        os.execv(command[0], command)


def leave_root(folder: str) -> None:
    """Default Docker allows only the first way; a container with a single user allows only the second."""
    try:
        try:
            become_nobody(folder)
        except OSError:
            hand_over(folder, 0)
            appear_as_nobody()
    except OSError as error:
        sys.exit(
            f"Postgres refuses to run as root, and here root can neither change user nor make a user "
            f"namespace ({error.strerror}). Run Skillyard as an ordinary user, or set SKILLYARD_DATABASE_URL."
        )


def become_nobody(folder: str) -> None:
    """Keeps CAP_DAC_OVERRIDE, to pass through folders such as /root without changing their modes."""
    hand_over(folder, NOBODY)
    # Without this, changing user drops the capability, and access(2) ignores it.
    prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
    effective_permitted_inheritable = (ctypes.c_uint32 * 6)(*[1 << CAP_DAC_OVERRIDE] * 3)
    check(libc.capset(header, effective_permitted_inheritable))
    prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_DAC_OVERRIDE)


def appear_as_nobody() -> None:
    """Enters a user namespace in which root, and root's files, have nobody's id."""
    maps = {"setgroups": "deny", "uid_map": f"{NOBODY} 0 1", "gid_map": f"{NOBODY} {os.getegid()} 1"}
    check(libc.unshare(CLONE_NEWUSER))
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def hand_over(folder: str, owner: int) -> None:
    if os.stat(folder).st_uid == owner:
        return
    # The folder itself comes last, so an interrupted hand-over is made again.
    for parent, _, files in os.walk(folder, topdown=False):
        for name in [*files, "."]:
            os.lchown(os.path.join(parent, name), owner, -1)


def prctl(option: int, first: int, second: int = 0) -> None:
    check(libc.prctl(option, *(ctypes.c_ulong(value) for value in (first, second, 0, 0))))


def check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    main(*sys.argv[1:])
