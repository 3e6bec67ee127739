"""Several processes, one run. Each rank writes its own journal, and rank 0 seals them all.

They meet in torch's key-value store, never in a collective: a rank that has faulted, or has no callback, must not
hang the others.
"""

import json
from dataclasses import asdict
from datetime import timedelta
from itertools import count
from typing import Any, NoReturn

import torch.distributed

from tracebench.adapter.hooks import RunWriter, WatchedRun
from tracebench.adapter.models import JobCapture
from tracebench.adapter.trackers import ActiveRun
from tracebench.errors import BadInput
from tracebench.evidence.record import RunIdentity
from tracebench.process.session import SessionState

_WAIT = timedelta(seconds=120)


def rank_and_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


class Ranks(SessionState):
    """This process's link to the other ranks. All the trainers in a process share one."""

    def __init__(self) -> None:
        self._led: WatchedRun | None = None
        self._writer: RunWriter | None = None
        self._is_abandoned, self._rounds = False, count()

    def lead(self, run: WatchedRun, size: int) -> None:
        """On rank 0, invite the other ranks to record. Each shows as a gap until its recording is sealed."""
        if run is self._led:
            return
        self._led, names = run, [run.reserve_recording() for _ in range(1, size)]
        _store().set(f"tracebench/{next(self._rounds)}", json.dumps([asdict(run.run.identity), names]))

    def dismiss(self) -> None:
        """On rank 0, tell the other ranks that there is no run, so that they do not wait for one."""
        if not self._is_abandoned:
            self._is_abandoned = True
            _store().set(f"tracebench/{next(self._rounds)}", "null")

    def follow(self, rank: int) -> RunWriter | None:
        """On any other rank, wait for rank 0's invitation and return a writer, or None if there is no run."""
        if self._is_abandoned or (self._writer and self._writer.takes_decisions):
            return self._writer
        self._is_abandoned, self._writer, key = True, None, f"tracebench/{next(self._rounds)}"
        _store().wait([key], _WAIT)
        if (invitation := json.loads(_store().get(key))) is None:
            return None
        identity, names = invitation
        run = ActiveRun(RunIdentity(**identity), _not_ours)
        self._writer = RunWriter(
            JobCapture.current().settings, JobCapture.current().faults, run, announced=names[rank - 1]
        )
        self._is_abandoned = False
        return self._writer


def _not_ours() -> NoReturn:
    raise BadInput("only rank 0 writes to the run")
