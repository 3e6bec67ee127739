"""The prover: a process of its own that replays a job's sample, so that the work takes neither the job's GIL nor its memory.

It reads the local store, and knows no tracker. The job signs and attaches the verdict.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracebench.capsule.crypto import keys
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.combinations import can_prove
from tracebench.capsule.format.manifest import Manifest
from tracebench.capsule.format.verdicts import Reason, Verdict
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.location import store_location
from tracebench.capsule.read.proof import Obstacle
from tracebench.environment.installed import installed_paths
from tracebench.environment.runtime import gpu_names
from tracebench.process import resources
from tracebench.process.termination import Termination
from tracebench.settings.config import Settings
from tracebench.store.locations import home, local_store
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import one_line

_START = "import os, sys; os.nice(int(sys.argv[1])); from tracebench.audit.prover import main; main()"
_OWN_MEMORY = 150 << 20
"""The prover's own needs. Its worker is expected to need no more than the job."""
_LEAST_FREE_MEMORY = 64 << 20
_POLL_SECONDS, _GRACE_SECONDS = 1, 2
_SHARE_BEFORE_VERDICT = 0.8
"""The hash-seed probe ends after this share of the time limit, so that the verdict is not lost with the process."""
_NO_GPU = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")


class ProofOrder(Document):
    """The segments to draw a sample from, each as its recording and its number."""

    run: RunName
    segments: list[tuple[str, int]]
    key_store: str | None


class ProofAttempt(Document):
    """The prover's unsigned verdict, and the obstacle that kept it from replaying all or some of the sample."""

    verdict: Verdict | None = None
    obstacle: Obstacle | None = None
    error: str | None = None
    cpu_seconds: float = 0


def order_for(segments: Sequence[Manifest], settings: Settings) -> ProofOrder | None:
    """Return None if no decision of these segments could prove anything."""
    provable = (each for each in segments if each.decisions and any(map(can_prove, each.contexts.values())))
    ids = [(each.recording, each.segment) for each in provable]
    return ProofOrder(run=segments[0].run, segments=ids, key_store=settings.key_store) if ids else None


def run_prover(order: ProofOrder, seconds: float, niceness: int) -> ProofAttempt:
    """Start a prover and wait for it, unless the job cannot spare the resources."""
    if obstacle := _obstacle(resources.resident_memory() + _OWN_MEMORY):
        return ProofAttempt(obstacle=obstacle)
    if resources.uses_gpu():
        return ProofAttempt(obstacle=Obstacle.GPU)
    # In a frozen or an embedding program, the executable would start the job again.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return ProofAttempt(obstacle=Obstacle.UNCONFINED)
    environment = {**os.environ, **_NO_GPU, "TRACEBENCH_HOME": str(home())}
    environment |= dict.fromkeys(("TRACEBENCH_AUTOLOG", "TRACEBENCH_PARENTS"), "")
    # The job may have added a folder of packages to its path, or left the folder that PYTHONPATH is relative to.
    environment["PYTHONPATH"] = os.pathsep.join(installed_paths())
    started = time.monotonic()
    arguments = niceness, os.getpid(), started + _SHARE_BEFORE_VERDICT * seconds
    command = [sys.executable, "-P", "-c", _START, *map(str, arguments)]
    # Files, since a worker that the job forks meanwhile would hold a pipe open.
    with tempfile.TemporaryFile() as asked, tempfile.TemporaryFile() as reply:
        asked.write(order.canonical())
        asked.seek(0)
        streams: dict[str, Any] = {"stdin": asked, "stdout": reply, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        try:
            while process.poll() is None and not (
                obstacle := _obstacle(_LEAST_FREE_MEMORY, started + seconds)
            ):
                # Each look takes the job's GIL, so look less often as the replay goes on.
                time.sleep(min(_POLL_SECONDS, 0.01 + (time.monotonic() - started) / 20))
        finally:
            _stop(process)
        reply.seek(0)
        with suppress(ValueError):  # It was stopped or killed before it answered.
            return ProofAttempt.model_validate_json(reply.read())
    return ProofAttempt(obstacle=obstacle or Obstacle.INTERRUPTED, cpu_seconds=time.monotonic() - started)


def _obstacle(memory: int, deadline: float = float("inf")) -> Obstacle | None:
    if Termination.current().is_stopping:
        return Obstacle.TERMINATED
    if (free := resources.free_memory()) is not None and free < memory:
        return Obstacle.MEMORY
    return Obstacle.TIME if time.monotonic() > deadline else None


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Let the prover end its workers and remove its scratch folders, if it is still running."""
    with process:
        process.terminate()
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_end_with_job, args=(int(sys.argv[2]),), daemon=True).start()
    with suppress(OSError):  # If memory runs out after all, the kernel kills the replay and not the job.
        Path("/proc/self/oom_score_adj").write_text("1000")
    reply = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A model's library may print.
    try:
        attempt = _attempt(ProofOrder.model_validate_json(sys.stdin.buffer.read()), float(sys.argv[3]))
    except Exception as error:
        attempt = ProofAttempt(obstacle=Obstacle.INTERRUPTED, error=one_line(repr(error)))
    with reply:
        reply.write(attempt.model_copy(update={"cpu_seconds": sum(os.times()[:4])}).canonical())


def _end_with_job(job: int) -> None:
    while os.getppid() == job:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _attempt(order: ProofOrder, probes_end: float) -> ProofAttempt:
    from tracebench.replay.interface import CannotConfine, ReplayOptions
    from tracebench.replay.proof_sample import replay_sample

    wanted = set(order.segments)
    location = replace(store_location(local_store(), order.run), only={each for each, _ in wanted})
    contents = read_contents(location, keys.load_trust(settings=Settings(key_store=order.key_store)))
    # The job may be sealing a later segment now, and what is wrong with the others is the audit's to report.
    segments = [each for each in contents.segments if each.id in wanted and each.trusted]
    contents = replace(contents, segments=segments, unfinished=[])
    try:
        # The job has just run this code, so it is trusted. The user has not agreed to run it unconfined.
        verdict = replay_sample(
            contents, ReplayOptions(trust_code=True, requires_os_isolation=True), probes_end
        )
    except CannotConfine:
        verdict = replay_sample(contents, ReplayOptions(), probes_end)
    if not verdict.covered:
        return ProofAttempt()
    # The GPU that was hidden from the replay is the only thing that can differ from the job's runtime.
    if verdict.runtime_differences and gpu_names():
        return ProofAttempt(obstacle=Obstacle.GPU)
    obstacles = {Reason.NEEDS_TRUST: Obstacle.UNCONFINED, Reason.OUT_OF_MEMORY: Obstacle.MEMORY}
    obstacle = next((each for code, each in obstacles.items() if verdict.decisions_with(code)), None)
    return ProofAttempt(verdict=verdict, obstacle=obstacle)
