"""Saves a replay's results as it goes, so that an interrupted replay can resume."""

import json
import secrets
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tracebench.capsule.read.contents import Contents
from tracebench.environment.runtime import describe_runtime
from tracebench.replay.interface import Result
from tracebench.store import blobs, strict_json
from tracebench.store.locations import home

_MAX_OUTPUTS = 50


class Replayed(NamedTuple):
    """One replayed decision: its place in a capsule, and its result."""

    capsule: str
    position: int
    decision: str
    result: Result


class Progress:
    """The results of a replay so far, saved to a file that holds no payload.

    Only a replay with the same capsules, options and runtime resumes from it.
    """

    def __init__(self, contents: Contents, *choices: object, resumes: bool = True) -> None:
        """Pass `resumes=False` if the results depend on more than `choices`, as with a live server."""
        state = [
            [(each.digest, sorted(each.erased)) for each in contents.segments],
            choices if resumes else None,
            describe_runtime(),
        ]
        self._file = home() / "replays" / f"v2-{blobs.digest_of(strict_json.canonical(state))[:32]}.jsonl"
        self.seed = secrets.randbits(32)
        self.done: list[Replayed] = []
        self._outputs_kept, self._resumes = 0, resumes
        # Any result that cannot be read is replayed again.
        with suppress(OSError, ValueError, IndexError, TypeError, KeyError):
            lines = self._file.read_text().split("\n")[:-1]
            self.seed = int(lines[0])
            for *place, fields in map(json.loads, lines[1:]):
                texts = {name: tuple(fields[name]) for name in ("differences", "notes")}
                self.done.append(Replayed._make([*place, Result(**{**fields, **texts})]))
        # Drop duplicates, since two replays may have shared the file.
        self.done = list({each[:2]: each for each in self.done}.values())
        self._write("w", [str(self.seed), *map(self._line, self.done)])

    @staticmethod
    def _line(replayed: Replayed) -> str:
        result = replayed.result
        step = result.step and {"number": result.step["number"]}
        without_payload = replace(result, candidates=None, output=None, private=None, step=step)
        return json.dumps([*replayed[:3], vars(without_payload)])

    def _write(self, mode: str, lines: list[str]) -> None:
        if not self._resumes:
            return
        with suppress(OSError):  # With a read-only home the replay still runs, but cannot be resumed.
            if mode == "w":
                self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open(mode) as stream:
                stream.writelines(f"{line}\n" for line in lines)

    def add(self, batch: list[Replayed]) -> None:
        for each in batch:
            is_kept = each.result.outcome != "exact" and self._outputs_kept < _MAX_OUTPUTS
            self._outputs_kept += is_kept
            self.done.append(each if is_kept else each._replace(result=replace(each.result, output=None)))
        # Do not save `not_replayable` results: another machine, more memory or more trust may change them.
        self._write("a", [self._line(each) for each in batch if each.result.outcome != "not_replayable"])

    def finish(self) -> None:
        with suppress(OSError):
            self._file.unlink()
