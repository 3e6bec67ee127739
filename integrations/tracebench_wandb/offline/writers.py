"""Tell a running job from a killed one by whether its log is open, since the two logs look alike."""

import os
import stat
from contextlib import suppress
from glob import iglob
from pathlib import Path


def is_open_for_writing(file: Path) -> bool:
    """Return whether a process of this machine has the file open for writing. This works only on Linux."""
    for descriptor in iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.readlink(descriptor) == str(file) and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                return True
    return False
