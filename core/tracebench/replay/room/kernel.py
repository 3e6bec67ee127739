"""Confinement by Linux. Landlock limits the files; seccomp blocks connections and reports them to the parent.

The kernel pauses the worker at each watched system call, whether Python or a C driver makes it, and the parent answers.
So the parent knows of an attempt even if the worker swallows the error.
"""

import errno
import fcntl
import os
import socket
import struct
from contextlib import suppress
from functools import cache
from typing import Any

from tracebench.replay.room.policy import Access, Policy

# The system calls that change files, each with the positions of its (folder descriptor, path) arguments.
_WRITE_CALLS: dict[str, tuple[tuple[int | None, int], ...]] = {
    **dict.fromkeys(("creat", "mkdir", "rmdir", "unlink", "truncate", "mknod"), ((None, 0),)),
    **dict.fromkeys(("chmod", "chown", "lchown", "utime", "utimes"), ((None, 0),)),
    **dict.fromkeys(("setxattr", "lsetxattr", "removexattr", "lremovexattr"), ((None, 0),)),
    **dict.fromkeys(("mkdirat", "unlinkat", "mknodat", "fchmodat", "fchmodat2", "fchownat"), ((0, 1),)),
    **dict.fromkeys(("utimensat", "futimesat"), ((0, 1),)),
    **dict.fromkeys(("rename", "link"), ((None, 0), (None, 1))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), ((0, 1), (2, 3))),
    "symlink": ((None, 1),),
    "symlinkat": ((1, 2),),
}
_OPEN_CALLS = {"open": (None, 0), "openat": (0, 1)}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# These would bypass the watched calls. They fail with ENOSYS, so that callers fall back to the watched ones.
_DISABLED_CALLS = ("io_uring_setup", "openat2", "setxattrat", "removexattrat")
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_RECEIVE, _SEND, _CONTINUE, _WORKING_FOLDER = 0xC0502100, 0xC0182101, 1, -100


def confine(policy: Policy, parent: socket.socket) -> None:
    """Confine this process, which must have one thread, and hand the parent the descriptor on which to listen."""
    import landlock
    import pyseccomp as seccomp

    if landlock.landlock_abi_version() < 3:  # Before it, a file outside could still be truncated.
        raise OSError("Landlock is too old")
    files, reading = landlock.Ruleset(), landlock.FSAccess.READ_FILE | landlock.FSAccess.EXECUTE
    for path in (*policy.readable, *policy.writable, "/proc/self"):
        on_file = reading | landlock.FSAccess.WRITE_FILE if path in policy.writable else reading
        on_folder = None if path in policy.writable else reading | landlock.FSAccess.READ_DIR
        files.allow(path, rules=on_folder if os.path.isdir(path) else on_file)
    calls = seccomp.SyscallFilter(seccomp.ALLOW)
    for name in (*_WRITE_CALLS, *_OPEN_CALLS, *_DISABLED_CALLS, "connect", "bind", "sendmmsg", "kill"):
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:  # An older libseccomp lacks the newest.
            calls.add_rule(seccomp.ERRNO(errno.ENOSYS) if name in _DISABLED_CALLS else seccomp.NOTIFY, name)
    calls.add_rule(seccomp.NOTIFY, "sendto", seccomp.Arg(4, seccomp.NE, 0))
    calls.add_rule(seccomp.NOTIFY, "sendmsg", seccomp.Arg(0, seccomp.NE, parent.fileno()))
    os.close(listener := os.dup(0))  # The kernel gives the listener the lowest free number.
    calls.load()
    socket.send_fds(parent, [b"."], [listener])
    os.close(listener)
    files.apply()


class Supervisor:
    """The parent's side: it answers the paused calls of one worker and of the processes that the worker starts."""

    def __init__(self, listener: int, policy: Policy, worker: int) -> None:
        import pyseccomp

        self.listener, self._policy, self._worker = listener, policy, worker
        self._name_of = cache(pyseccomp.resolve_syscall)
        self.is_blind = False
        """Set if the worker's memory could not be read, so that a refused file access may have been missed."""

    def answer(self) -> str | None:
        """Allow or refuse one paused call. Return its target if the refusal is an `Access.ATTEMPT`."""
        try:
            fcntl.ioctl(self.listener, _RECEIVE, request := bytearray(_REQUEST.size))
        except FileNotFoundError:  # The caller has gone, or a signal interrupted it.
            return None
        ticket, process, _, number, architecture, _, *arguments = _REQUEST.unpack(request)
        name = self._name_of(architecture, number).decode()
        try:
            access, target = self._judge(process, name, arguments)
        except PermissionError:
            self.is_blind, target = True, "an address"
            if name in _OPEN_CALLS or name in _WRITE_CALLS:
                access = Access.ALLOWED
            else:
                access = Access.REFUSED if name == "bind" else Access.ATTEMPT
        except (OSError, ValueError, OverflowError, struct.error):
            access, target = Access.REFUSED, ""
        # Landlock has the last word on an open, and gives "no such file" where that is true.
        continues = access is Access.ALLOWED or name in _OPEN_CALLS
        refusal = errno.EEXIST if name.startswith("mkdir") and os.path.isdir(target) else errno.EACCES
        error, flags = (0, _CONTINUE) if continues else (-refusal, 0)
        with suppress(FileNotFoundError):
            fcntl.ioctl(self.listener, _SEND, _RESPONSE.pack(ticket, 0, error, flags))
        return target if access is Access.ATTEMPT else None

    def _judge(self, process: int, name: str, arguments: list[int]) -> tuple[Access, str]:
        if name == "kill":
            other = _signed(arguments[0])
            is_own = other == 0 or (other != -1 and os.getsid(abs(other)) == self._worker)
            return Access.ALLOWED if is_own or not arguments[1] else Access.ATTEMPT, f"process {other}"
        with open(f"/proc/{process}/mem", "rb", buffering=0) as memory:

            def read(at: int, size: int) -> bytes:
                return os.pread(memory.fileno(), size, at) if at else b""

            if name in _OPEN_CALLS or name in _WRITE_CALLS:
                writes = name in _WRITE_CALLS or bool(arguments[_OPEN_CALLS[name][1] + 1] & _WRITE_FLAGS)
                answers = []
                for folder, at in _WRITE_CALLS.get(name) or [_OPEN_CALLS[name]]:
                    descriptor = _WORKING_FOLDER if folder is None else _signed(arguments[folder])
                    path = _absolute(process, descriptor, read(arguments[at], 4096))
                    answers.append((self._policy.judge(path, writes), path))
                return max(answers, key=lambda each: each[0].value)
            if name in ("sendmsg", "sendmmsg"):
                at, size = struct.unpack("QI", read(arguments[1], 12))
            else:
                at, size = arguments[4:6] if name == "sendto" else arguments[1:3]
            return self._judge_address(process, name, read(at, min(size, 128)))

    def _judge_address(self, process: int, name: str, address: bytes) -> tuple[Access, str]:
        family = struct.unpack("H", address[:2])[0] if address else socket.AF_UNSPEC
        if family in (socket.AF_UNSPEC, socket.AF_NETLINK):  # The socket's existing peer, or the kernel.
            return Access.ALLOWED, ""
        if family == socket.AF_UNIX and address[2:3].strip(b"\0"):
            path = _absolute(process, _WORKING_FOLDER, address[2:])
            if self._policy.judge(path, writes=True) is Access.ALLOWED:
                return Access.ALLOWED, path
            is_name_service = path.endswith("nscd/socket") or "/systemd/userdb/" in path or "/sss/" in path
            return Access.REFUSED if is_name_service else Access.ATTEMPT, path
        hosts: dict[Any, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
        target = "a socket"
        if family in hosts:
            target = f"{socket.inet_ntop(family, address[hosts[family]])}:{int.from_bytes(address[2:4])}"
        # A bind is harmless: urllib3 binds to see whether IPv6 works.
        return Access.REFUSED if name == "bind" else Access.ATTEMPT, target


def _signed(argument: int) -> int:
    return int.from_bytes((argument & 0xFFFFFFFF).to_bytes(4), signed=True)


def _absolute(process: int, folder: int, text: bytes) -> str:
    path = os.fsdecode(text.partition(b"\0")[0])
    if path.startswith("/"):
        return path
    link = "cwd" if folder == _WORKING_FOLDER else f"fd/{folder}"
    return os.path.join(os.readlink(f"/proc/{process}/{link}"), path)
