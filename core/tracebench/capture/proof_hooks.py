"""Connects a recording to the default proof, whose modules are imported only when a sample is taken."""

import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from tracebench.capsule.format.manifest import Manifest
from tracebench.capsule.write.writer import RunWriter
from tracebench.process.termination import Termination

if TYPE_CHECKING:
    from tracebench.audit.service_proof import ServiceProof


def may_be_in_request() -> bool:
    """Return whether the calling code runs as a server's handlers do: in an event loop, or off the main thread."""
    with suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return threading.current_thread() is not threading.main_thread()


def prove_while_open(writer: RunWriter) -> None:
    """Replay a sample from time to time, after one of the writer's periodic seals."""

    @cache
    def service_proof() -> "ServiceProof":
        from tracebench.audit.service_proof import ServiceProof

        return ServiceProof(writer)

    def on_seal(segments: Sequence[Manifest]) -> None:
        service_proof().on_seal(segments)

    if writer.settings.prove:
        Termination.current().watch()
        writer.after_periodic_seal = on_seal


def prove_on_close(writer: RunWriter) -> None:
    """Prove a run that autologging does not end, as with `record()` or `capture()`: while it is open, and at its close."""

    def prove() -> None:
        from tracebench.audit.automatic_proof import PROVING, prove_and_audit

        with writer.faults.guard(PROVING, always=True):
            prove_and_audit(writer.run, writer.settings, writer.faults, may_be_in_request())

    if writer.settings.prove and not writer.after_close:
        Termination.current().is_interrupted = False
        prove_while_open(writer)
        writer.after_close = prove
