"""Says in one line, as the job exits, that autologging recorded nothing.

Only the job's first process says it. Each process below it inherits the name of a file, and creates that file when it
records its first decision.
"""

import atexit
import logging
import os
import re
import sys
from contextlib import suppress

from tracebench.process.mode import Mode
from tracebench.process.plugins import plugins
from tracebench.process.session import SessionState

VARIABLE = "TRACEBENCH_FIRST_PROCESS"
"""The first process's id, a colon, and the file's path."""
_TOOLS = ("tracebench", "pip", "ensurepip", "venv")
_NOTICE = "TraceBench recorded no decisions. If the job makes any, put @tracebench.decision on the function that decides"


class ExitNotice(SessionState):
    """Whether the job has recorded anything, and whether this process is the one to say that it has not."""

    def __init__(self) -> None:
        self._has_recorded = False
        self._pid: int | None = None

    def expect_decisions(self) -> None:
        """Call this when autologging is asked for. It does nothing in a process that a watched job started."""
        pid = os.getpid()
        is_first = os.environ.get(VARIABLE, f"{pid}:").startswith(
            f"{pid}:"
        )  # A launcher's `exec` keeps its id.
        if is_first and self._pid is None:
            folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
            self._pid, self._file = pid, os.path.join(folder, f"tracebench-recorded-{os.urandom(8).hex()}")
            os.environ[VARIABLE] = f"{pid}:{self._file}"
            atexit.register(self._on_exit)

    def note_recorded(self) -> None:
        if not self._has_recorded:
            self._has_recorded = True
            pid, _, file = os.environ.get(VARIABLE, "").partition(":")
            if file and pid != str(os.getpid()):
                with suppress(OSError, ValueError):
                    os.kill(int(pid), 0)  # If the first process has ended, nothing would remove the file.
                    os.close(os.open(file, os.O_CREAT | os.O_EXCL, 0o600))

    def _on_exit(self) -> None:
        if self._pid == os.getpid():
            has_recorded = self._has_recorded or os.path.exists(self._file)
            self.stop()
            if not (has_recorded or Mode.current().is_replay or _is_tool()):
                logging.getLogger("tracebench").warning(_NOTICE)

    def stop(self) -> None:
        if self._pid == os.getpid():
            self._pid = None
            os.environ.pop(VARIABLE, None)
            with suppress(OSError):
                os.unlink(self._file)


def _is_tool() -> bool:
    """Whether the program is an installer, a tracker's command or our own, which only inherited the job's variables."""
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None)
    command = module.partition(".")[0] if module else os.path.basename(next(iter(sys.argv), ""))
    return re.sub(r"[\d.]+$", "", command) in (*_TOOLS, *plugins("hooks"))
