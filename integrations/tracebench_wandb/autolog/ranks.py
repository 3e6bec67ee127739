"""Several processes, one run. Each rank writes its own journal, and rank 0 seals them all.

They meet in torch's key-value store, never in a collective: a rank that has faulted, or has no callback, must not
hang the others.
"""

import json
import os
from dataclasses import asdict
from datetime import timedelta
from itertools import count
from typing import Any, NoReturn

import torch.distributed

from tracebench.capsule.write import publishing
from tracebench.capsule.write.recorder import Recorder
from tracebench.capsule.write.sealing import close_spool
from tracebench.capsule.write.spool import spools
from tracebench.capture.calls import CallWriter
from tracebench.config import load_settings
from tracebench.errors import BadInput
from tracebench.evidence.interface import ActiveRun
from tracebench.evidence.record import RunIdentity
from tracebench.store.opening import local_store
from tracebench_wandb.autolog.session import Session, faults

_WAIT = timedelta(seconds=120)
_rounds = count()


def rank_and_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


class Ranks:
    """One for the process, however many trainers it makes."""

    def __init__(self) -> None:
        self._led: Session | None = None
        self._recorder: Recorder | None = None
        self._is_abandoned = False

    def lead(self, session: Session, size: int) -> None:
        """On rank 0. Until a rank's recording is sealed, the run's audit shows it as a gap."""
        if session is self._led:
            return
        self._led, names = session, [os.urandom(8).hex() for _ in range(1, size)]
        _store().set(f"tracebench/{next(_rounds)}", json.dumps([asdict(session.run.identity), names]))
        for name in names:
            publishing.announce(session.run.open(), name)

        def seal_others() -> None:
            for spool in (each for each in spools(local_store()) if each.recording in names):
                with faults().guard(
                    "seal another rank's decisions; `tracebench seal` will do it", always=True
                ):
                    publishing.publish(session.run.open(), close_spool(spool), load_settings().store)

        session.before_sealing.append(seal_others)

    def dismiss(self) -> None:
        """On rank 0, when it has no run, so that the others do not wait for one."""
        if not self._is_abandoned:
            self._is_abandoned = True
            _store().set(f"tracebench/{next(_rounds)}", "null")

    def follow(self, rank: int) -> Recorder | None:
        """On any other rank."""
        if self._is_abandoned or (
            self._recorder and not CallWriter(self._recorder, "torch").recording().is_closed()
        ):
            return self._recorder
        self._is_abandoned, self._recorder, key = True, None, f"tracebench/{next(_rounds)}"
        _store().wait([key], _WAIT)
        if (invitation := json.loads(_store().get(key))) is None:
            return None
        identity, names = invitation
        run = ActiveRun(RunIdentity(**identity), _not_ours)
        self._recorder = Recorder(load_settings(), None, None, run, faults(), announced=names[rank - 1])
        self._is_abandoned = False
        return self._recorder


def _not_ours() -> NoReturn:
    raise BadInput("only rank 0 writes to the run")


ranks = Ranks()
