import errno
import os
import signal
import traceback
from pathlib import Path

import tracebench


def home():
    return Path(os.environ["TRACEBENCH_HOME"])


def bind_all(rec, weights=b"weights"):
    Path("model").mkdir(exist_ok=True)
    Path("model/weights.bin").write_bytes(weights)
    rec.artifact("model", "model")
    rec.artifact("prompt", text="Answer: {question}")
    rec.artifact("config", text={"threshold": 0.5})
    rec.absent("index")


def recorded(count=3, weights=b"weights", **options):
    """A whole recording: one batch, whose nth decision is about person-n."""
    with tracebench.record(raise_errors=True, **options) as rec:
        bind_all(rec, weights)
        rows = range(count)
        ids = rec.decisions(
            [f"question-{n}" for n in rows],
            [f"answer-{n}" for n in rows],
            seed=7,
            subjects=[f"person-{n}" for n in rows],
        )
    return rec.capsule, ids


def flip(path, at=0):
    """Changes one bit, and keeps the file's size and mtime."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def files_holding(folder, needle):
    return [path for path in Path(folder).rglob("*") if path.is_file() and needle in path.read_bytes()]


def fork(work):
    if (child := os.fork()) == 0:
        code = 1
        try:
            code = work() or 0
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(code)
    return child


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail_at(step, fault, marker):
    """From here on, the step-th write, sync, rename, link or unlink of this process meets the fault."""
    calls = iter(range(1 << 30))

    def wrap(name):
        real = getattr(os, name)

        def call(*arguments, **options):
            if next(calls) == step:
                marker.touch()
                if name == "write":
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                if fault == "kill":
                    die()
                raise OSError(getattr(errno, fault), fault)
            return real(*arguments, **options)

        setattr(os, name, call)

    for name in ("write", "fsync", "replace", "link", "unlink"):
        wrap(name)
