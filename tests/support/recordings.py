import builtins
import errno
import io
import itertools
import json
import os
import signal
import traceback
from base64 import b64decode
from hashlib import sha256
from pathlib import Path

import tracebench
from tracebench.capsule.crypto import envelope
from tracebench.capsule.crypto.keys import key_id
from tracebench.capsule.write.registry import seal_follow_ups
from tracebench.store.strict_json import canonical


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


def seal_late():
    """Seal now the late decisions that a timer would seal soon."""
    seal_follow_ups()


def flip(path, at=0):
    """Changes one bit, and keeps the file's size and mtime."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def signed_again(data, key, change=lambda statement: None):
    """An envelope with a valid signature by this key, whatever the change makes it say."""
    statement = json.loads(b64decode(json.loads(data)["payload"]))
    statement["predicate"]["signer"] = envelope.signer_of(key)
    change(statement)
    payload = canonical(statement)
    return envelope._wrap(payload, key_id(key.public_key()), key.sign(envelope._to_sign(payload)))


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
    """From here on, the step-th call of this process that changes a file or a folder meets the fault."""
    calls, real_open, cut_short = itertools.count(), io.open, []

    def fail():
        if fault == "kill":
            die()
        raise OSError(getattr(errno, fault), fault)

    def wrap(name):
        real = getattr(os, name)

        def call(*arguments, **options):
            is_write = name in ("write", "pwrite")
            if is_write and arguments[0] in cut_short:
                cut_short.clear()
                fail()
            if next(calls) == step:
                marker.touch()
                if not is_write:
                    fail()
                # As the kernel does: a short count, and then the error.
                cut_short.append(arguments[0])
                written = real(arguments[0], arguments[1][: len(arguments[1]) // 2], *arguments[2:])
                return die() if fault == "kill" else written or call(*arguments)
            return real(*arguments, **options)

        setattr(os, name, call)

    class Raw(io.FileIO):
        def write(self, data):
            return os.write(self.fileno(), data)

    def open_(
        file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, closefd=True, opener=None
    ):
        """Python's own files write from C, where no patch of `os` reaches."""
        if not set(mode) & set("wxa+"):
            return real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
        stream = Raw(file, mode.replace("t", ""), closefd, opener)
        if buffering:
            stream = (io.BufferedRandom if "+" in mode else io.BufferedWriter)(stream)
        return stream if "b" in mode else io.TextIOWrapper(stream, encoding, errors, newline)

    for name in (
        "write",
        "pwrite",
        "ftruncate",
        "fsync",
        "replace",
        "rename",
        "link",
        "unlink",
        "mkdir",
        "rmdir",
    ):
        wrap(name)
    builtins.open = io.open = open_


def wandb_records():
    """The log of a finished run that logged a config and a table, and that table."""
    from tracebench_wandb.offline.log import protocol

    table = json.dumps({"columns": ["request", "output"], "data": [["q0", "a0"], ["q1", "a1"]]}).encode()
    cell = {"_type": "table-file", "path": "t.table.json", "sha256": sha256(table).hexdigest(), "nrows": 2}
    records = [
        {"run": {"run_id": "job", "project": "lab", "start_time": {"seconds": 1_790_000_000}}},
        {
            "config": {
                "update": [{"key": "seed", "value_json": "7"}, {"key": "prompt", "value_json": '"Say {it}"'}]
            }
        },
        {
            "history": {
                "item": [
                    {"key": "t", "value_json": json.dumps(cell)},
                    {"key": "_timestamp", "value_json": "1790000001"},
                ]
            }
        },
        {"exit": {"exit_code": 0}},
    ]
    return [protocol().Record(**record).SerializeToString() for record in records], table


def offline_folder(parent):
    """As the SDK would leave it, without the seconds that the SDK takes."""
    from tracebench_wandb.offline.chunks import framed

    (records, table), folder = wandb_records(), parent / "offline-run-20260921_141320-job"
    (folder / "files").mkdir(parents=True)
    (folder / "files/t.table.json").write_bytes(table)
    (folder / "run-job.wandb").write_bytes(framed(records))
    return folder
