"""Seeded mutation of valid samples, for each parser that we wrote. Only our own errors may come out."""

import io
import json
import os
import random
import re
import resource
import signal
import tarfile
import traceback
from base64 import b64decode
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zlib import crc32

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support.cli import ROOT
from tests.support.recordings import fork, offline_folder, wait, wandb_records
from tracebench.bench.traces import Columns, read_trace
from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.format import ledger, payloads, steps
from tracebench.capsule.format.manifest import Manifest, Tombstone
from tracebench.capsule.read import archive, verifier
from tracebench.capsule.read.export_index import archive_locations
from tracebench.capsule.write import journal
from tracebench.discovery import requirements, tables
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings
from tracebench.settings.config import load_settings
from tracebench.store import strict_json
from tracebench.store.blobs import Tree
from tracebench.trackers.interface import AccessOptions, open_run
from tracebench_wandb.offline.chunks import Frames, framed

FROZEN = ROOT / "tests/frozen"
HEADROOM = 512 << 20
SECONDS_FOR_ONE = 10
_TOKEN = re.compile(rb'"[^"]*"|-?\d[\d.]*|\[[^\[\]]*\]|\{[^{}]*\}|[A-Za-z_]+')
_AWKWARD = [
    *b'0 -1 1.5 1e308 1e999 1e-400 NaN nan inf -Infinity null true [] {} [[]] "" "x" "../x" "$" , : = \\ " # %'.split(),
    *(b"4294967296", b"9" * 19, b"9" * 400, b"9" * 5000, b"[" * 2000 + b"]" * 2000, b"[1,2,3]", b'{"a":{}}'),
    *(b"", b"\0", b"\n", b"\xff", b"\xff\xfe", b'"\\ud800"', b'"\\u0000"', "²٣".encode(), b"a" * 5000),
    *(b"0001-01-01T00:00+23:59", b"9999-12-31T23:59:59-23:59", b"2026-02-30", b"&a [*a]"),
]


def mutated(data, draw):
    """Mostly a whole token is changed, so that the input gets past the syntax."""
    for _ in range(draw.choice((1, 1, 2, 4))):
        at = draw.randrange(len(data) + 1)
        end, kind = at + draw.choice((1, 1, 4, 32)), draw.randrange(10)
        if kind < 5 and (token := _TOKEN.search(data, at)):
            at, end = token.span()
        other = _TOKEN.search(data, draw.randrange(len(data) + 1))
        new = {
            4: other[0] if other else b"",
            6: draw.randbytes(end - at),
            7: b"",
            8: data[at:end] * draw.choice((2, 50)),
        }.get(kind, draw.choice(_AWKWARD))
        data = data[:at] if kind == 9 and draw.random() < 0.5 else data[:at] + new + data[end:]
    return data


def _members(name="export-v1.tar"):
    with tarfile.open(FROZEN / name) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def _member(ending):
    return next(data for name, data in _members().items() if ending in name)


def _file(name, data):
    (path := Path(name)).write_bytes(data)
    return path


# Each target sets up, and returns a function that makes one input with `change` and parses it.


def _archive():
    trust, samples = keys.load_trust([FROZEN / "key-v1.pem"]), [_members(), _members("excerpt-v1.tar")]

    def one(change, draw):
        members, stream = draw.choice(samples), io.BytesIO()
        hurt = draw.choice([*members, *["export.json"] * 4, *[None] * 4])
        for name, data in members.items():
            archive.write_entry(stream, name, io.BytesIO(change(data) if name == hurt else data))
        archive.write_end(stream)
        file = _file("x.tar", stream.getvalue() if hurt else change(stream.getvalue()))
        if verifier.verify(archive_locations(archive.Archive(file)), trust).verdict != "verified":
            raise TraceBenchError("refused")
        assert _members(file.resolve()) == members

    return one


def _ledger():
    bodies = [line[9:] for line in _member("ledger.log").splitlines()]

    def one(change, draw):
        body = change(draw.choice(bodies))
        try:
            ledger.from_line(b"%08x %b\n" % (crc32(body), body))
        except ValueError as error:  # Its stated way of refusing.
            raise TraceBenchError("refused") from error

    return one


def _journal():
    sample = b"".join(journal.frame(number, b"line", b"entry" * number) for number in range(5))

    def one(change, draw):
        for frame in journal.JournalReader(io.BytesIO(change(sample)), 0):
            assert (frame.line, frame.entry) == (b"line", b"entry" * frame.sequence)

    return one


def _payload():
    import numpy as np
    import pandas as pd

    frame = pd.DataFrame({"a": [1, 2], "b": ["x", None], "c": pd.Categorical(["u", "v"])})
    plain = {
        "a": [1, 2**70, float("inf"), b"b", ("\ud800", Decimal(1))],
        2: [datetime(2026, 1, 1, tzinfo=UTC)],
    }
    values = [
        plain,
        timedelta(1),
        np.eye(2),
        np.array(["a", None]),
        np.ma.array([1]),
        frame,
        frame["a"],
        frame.index,
    ]
    samples = list(map(payloads.encode, values))

    def one(change, draw):
        sample = draw.choice(samples)
        end = 5 + int.from_bytes(sample[1:5], "little")
        tree = change(sample[5:end])
        whole = b"t" + len(tree).to_bytes(4, "little") + tree + sample[end:]
        payloads.decode(whole if draw.random() < 0.7 else change(sample))

    return one


def _trail():
    step = steps.Step(1, "http", "GET /", payloads.encode({"a": 1}), items=[b"sx"], ending="raised")
    sample = steps.encode(steps.Trail([step], {"f m": {"": b"sx"}}, session="s", seconds=1.5))
    return lambda change, draw: steps.decode(change(sample))


def _json():
    sample = next(data for data in _members().values() if b"tracebench/tree/v1" in data)
    return lambda change, draw: strict_json.parse(Tree, change(sample), "tree")


def _envelope():
    key = Ed25519PrivateKey.from_private_bytes(bytes(32))
    samples = [(_member("capsule.json"), Manifest), (_member("tombstones/"), Tombstone)]

    def one(change, draw):
        data, kind = draw.choice(samples)
        if draw.random() < 0.2:
            return envelope.open_envelope(change(data), kind, "envelope")
        payload = b64decode(json.loads(data)["payload"])
        payload = change(re.sub(rb'(?<="signer":")\w+', envelope.signer_of(key).encode(), payload))
        signed = envelope._wrap(payload, keys.key_id(key.public_key()), key.sign(envelope._to_sign(payload)))
        return envelope.open_envelope(signed, kind, "envelope")

    return one


def _wandb_framing():
    records = [b"one", b"two" * 12_000, b"", b"four"]
    sample = framed(records)

    def one(change, draw):
        assert set(Frames(io.BytesIO(change(sample)))) <= set(records)

    return one


def _wandb_log():
    from tracebench_wandb.offline.log import protocol

    folder, (records, _), names = offline_folder(Path.cwd()), wandb_records(), load_settings().known_names()

    def one(change, draw):
        changed, at = list(records), draw.randrange(len(records))
        record = protocol().Record.FromString(records[at])
        if (items := [*record.config.update, *record.history.item]) and draw.random() < 0.8:
            item = draw.choice(items)
            item.value_json = change(item.value_json.encode()).decode(errors="replace")
            changed[at] = record.SerializeToString()
        else:
            changed[at] = change(records[at])
        (folder / "run-job.wandb").write_bytes(framed(changed))
        list(open_run(str(folder), AccessOptions(None)).evidence(names).decisions)

    return one


def _table():
    names = load_settings().known_names()
    samples = {
        "t.csv": b'request,output,seed,subject,model\n"a, b",c,7,81,gpt-4o\nd,NA,8,82.0,x\n',
        "t.json": b'{"columns": ["request", "output", "seed", "subject"], "data": [["a", [1], 7, 81.0]]}',
        "rows.json": b'[{"request": "a", "output": {"b": 1}, "trace_id": "t", "subject": 8}]',
        "t.jsonl": b'{"request": "a", "output": 1, "prompt": "Say {it}"}\n{"request": null, "output": 2}\n',
    }

    def one(change, draw):
        rows = tables.read_rows(name := draw.choice(list(samples)), change(samples[name]), names)
        list(tables.table_decisions(name, rows, 0, Findings(), names, lambda *_: None))

    return one


def _requirements():
    samples = {
        "requirements.txt": b'numpy==2.0.0 --hash=sha256:ab \\\n # c\na[b]>=1,<2 ; python_version < "3.12"\n-r x\n',
        "conda.yaml": b"name: a\ndependencies:\n- python=3.11.2\n- pip\n- pip:\n  - numpy==2.0.0\n",
        "uv.lock": b'version = 1\n[[package]]\nname = "a"\nversion = "1.0"\n[[package]]\nname = "b"\n',
    }
    return lambda change, draw: requirements.read_environment(
        name := draw.choice(list(samples)), change(samples[name]), name
    )


def _trace():
    samples = [
        b"time,in,out\n2023-11-16 18:17:03.97,4808,10\n2023-11-16T18:17:04+01:00,3.0,1e2\n",
        b'time;in;out\n16/11/2023 6:17 PM;"4,808";10\n17 Nov 2023 18:17:04 +0100;3;8\n',
        b"time\tin\tout\n1700158623.5\t1\t2\n45246.76\t3\t4\n",
    ]
    return lambda change, draw: read_trace(
        _file("t.csv", change(draw.choice(samples))), Columns("time", "in", "out"), draw.random() < 0.1, None
    )


def _settings():
    sample = re.search(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)[
        1
    ].encode()

    def one(change, draw):
        settings = load_settings(_file("tracebench.toml", change(sample)))
        settings.all_horizons(), settings.known_names().key("columns", "request")

    return one


TARGETS = {
    target.__name__[1:]: target
    for target in (
        *(_archive, _ledger, _journal, _payload, _trail, _json, _envelope),
        *(_wandb_framing, _wandb_log, _table, _requirements, _trace, _settings),
    )
}


def fuzz(name, rounds):
    """Counts of `parsed` and `refused`, and of each other ending. It writes to the working folder."""
    one = TARGETS[name]()
    one(lambda data: data, random.Random(1))

    def work():
        with suppress(FileNotFoundError):  # Only Linux has the file, or keeps to the limit.
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + HEADROOM, used + HEADROOM))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        endings, first, progress = Counter(), {}, os.open("round", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for number in range(rounds):
            os.pwrite(progress, b"%d" % number, 0)
            signal.alarm(SECONDS_FOR_ONE)
            draw = random.Random(f"{name}/{number}")
            try:
                one(lambda data, draw=draw: mutated(data, draw), draw)
                endings["parsed"] += 1
            except TraceBenchError:
                endings["refused"] += 1
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                ours = [
                    each
                    for each in frames
                    if "site-packages" not in each.filename and str(ROOT) in each.filename
                ]
                where = f"{type(error).__name__} at {Path(ours[-1].filename).name}:{ours[-1].lineno}"
                endings[first.setdefault(where, f"{where}, round {number}: {error!s:.80}")] += 1
        Path("endings.json").write_text(json.dumps(endings))

    if code := wait(fork(work)):
        return {f"exit {code} in round {Path('round').read_text()}": 1}
    return json.loads(Path("endings.json").read_text())
