"""The files that the clean room's worker may use, and the refusals that make a decision not replayable."""

import glob
import os
import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from tracebench.environment.installed import PYTHON_DATA, is_below

# Not all of /usr, /etc or /proc: those also hold checkouts, credentials and other processes' arguments.
_SYSTEM = (
    "/bin /lib* /usr/bin /usr/lib* /usr/local/lib* /usr/local/cuda* /usr/share/zoneinfo /usr/share/locale /etc/ld.so.* "
    "/etc/localtime /etc/os-release /etc/mime.types /etc/ssl/certs /etc/ssl/openssl.cnf /sys /dev/*random /dev/zero "
    "/proc/cpuinfo /proc/meminfo /proc/stat /proc/devices /proc/modules /proc/driver /proc/sys/vm"
)
_PYTHON = ("bin", "lib*", "pyvenv.cfg", *PYTHON_DATA)
_DEVICES = "/dev/null /dev/nvidia*"
_PROBED = ("/dev", "/proc", "/sys", "/run/systemd", "/var/lib/sss", "/usr/share", "/usr/local/ssl")
_SYSTEM_SETTINGS = (
    "/etc/ssl",
    "/etc/pki",
    "/etc/ld.so.conf.d",
    "/etc/fonts",
    "/usr/local/share/fonts",  # matplotlib, which shap imports, lists the fonts.
    "/usr/X11R6",
    "/usr/X11",
    "/etc/httpd",
    "/etc/apache2",
    "/usr/local/etc/mime.types",
)
_SEARCHED_NAMES = ("HEAD", "commondir", ".git", "openssl.cnf")
"""MLflow looks for a repository in each folder above its own, and a wheel's OpenSSL for settings where it was built."""
USER = "tracebench"
"""The worker's user name. Some libraries create a folder named after it on import, whatever TMPDIR says."""
_CACHE = re.compile(rf"(?:(?:/var)?/tmp/\w+[-_]{USER}|/var/cache/fontconfig)(?:/|$)")


class Access(Enum):
    """The policy's answer to one use of a path."""

    ALLOWED = auto()
    REFUSED = auto()
    """Refused, but harmless: libraries probe the system and write caches, and carry on when they cannot."""
    ATTEMPT = auto()
    """Refused, and the decision cannot be replayed."""


class Policy(NamedTuple):
    """The worker reads `readable`, and writes only `writable`, whose first item is its scratch folder."""

    readable: list[str]
    writable: list[str]

    def judge(self, path: str, writes: bool) -> Access:
        """`path` is absolute."""
        unresolved = path = os.path.normpath(path)
        if not writes and path.startswith("/sys/fs/cgroup/"):  # XGBoost reads its quota there at every call.
            return Access.ALLOWED
        # Imports open thousands of .pyc files, and following their links would take most of the time.
        if not writes and path.endswith(".pyc") and is_below(path, self.readable):
            return Access.ALLOWED
        if not path.startswith(("/proc/", "/dev/")):  # Their links differ from process to process.
            path = os.path.realpath(path)
        if is_below(path, self.writable):
            return Access.ALLOWED
        if is_below(path, self.readable) or path.startswith("/proc/self/"):
            return Access.REFUSED if writes else Access.ALLOWED
        if _CACHE.match(unresolved):
            return Access.REFUSED
        if writes:  # `os.makedirs` tries to make the folders above the one that it needs.
            is_harmless = is_below(unresolved, ("/dev", "/proc")) or is_below(self.writable[0], [path])
        else:  # A warning or a traceback looks for the source file that a pickled function came from.
            is_code = path.endswith((".py", ".pyc")) or ".so" in os.path.basename(path)
            is_harmless = (
                is_code
                or unresolved == "/tmp"  # LLVM's OpenMP, which conda's torch uses, checks that it exists.
                or os.path.basename(unresolved) in _SEARCHED_NAMES
                or os.path.dirname(unresolved) == "/etc"
                or is_below(unresolved, _PROBED + _SYSTEM_SETTINGS)
            )
        return Access.REFUSED if is_harmless else Access.ATTEMPT


def _existing(patterns: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(path) for pattern in patterns for path in glob.glob(pattern)))


def make_policy(scratch: str, folders: Iterable[str], prefixes: Iterable[str]) -> Policy:
    """Allow reading `folders`, the Python at `prefixes` and the system's libraries, and writing in `scratch`."""
    python = [f"{glob.escape(top)}/{name}" for top in prefixes for name in _PYTHON]
    readable = _existing([*map(glob.escape, folders), *python, *_SYSTEM.split()])
    return Policy(readable, _existing([glob.escape(scratch), *_DEVICES.split()]))
