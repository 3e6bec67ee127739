"""The parent's handle on one worker of the clean room."""

import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracebench.capsule.format.verdicts import Isolation, Reason
from tracebench.environment.local_settings import SETTINGS_VARIABLE, is_locale_variable
from tracebench.errors import BadInput
from tracebench.process.mode import REPLAYING_VARIABLE
from tracebench.replay.interface import CannotConfine, NotReplayable, ReplayOptions
from tracebench.replay.room.channel import receive, send
from tracebench.replay.room.kernel import Supervisor
from tracebench.replay.room.paths import Paths
from tracebench.replay.room.policy import USER, make_policy
from tracebench.text.safe_text import shorten

_START = (
    "import json, sys; sys.path[len(sys.path) if sys.flags.no_site else 0 :] = json.loads(sys.argv[1]); "
    "from tracebench.replay.room.start import main; main(sys.argv[2])"
)
_LOCALE_VARIABLES = ("LANG", "LC_", "TZ")
_INHERITED = (*_LOCALE_VARIABLES, "LD_LIBRARY_PATH", "OPENBLAS_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_GRACE_SECONDS = 2
"""How long a job may continue after a forbidden access. A client might otherwise retry for minutes."""


class OutOfTime(Exception):
    """A worker did not answer by the time that its parent had set."""


class Room:
    """A fresh worker for one set of code. `variables` are the recorded environment variables, such as thread counts."""

    answer_by = math.inf
    """The monotonic time after which a job raises OutOfTime."""

    def __init__(
        self,
        replayer: str,
        options: ReplayOptions,
        artifacts: Path,
        code: Path | None,
        variables: Mapping[str, str],
        paths: Paths,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tracebench-room-", ignore_cleanup_errors=True)
        scratch = os.path.realpath(self._folder.name)
        readable = [str(artifacts), *paths.readable]
        policy = make_policy(scratch, readable, paths.prefixes) if options.isolated else None
        self._channel, worker_end = socket.socketpair()
        self._supervisor: Supervisor | None = None
        self._import_attempts: list[str] = []
        """Forbidden accesses by the environment's packages while they were imported."""
        self.stopped_by: NotReplayable | None = None
        """The blocker of the last job that failed."""
        settings = json.dumps([worker_end.fileno(), policy, paths.packages, paths.spare])
        stderr_file = Path(scratch, "start.txt")
        inherited = _clean_environment(scratch) if policy else os.environ
        if SETTINGS_VARIABLE in variables:  # The recorded locale takes the place of this machine's.
            inherited = {name: value for name, value in inherited.items() if not is_locale_variable(name)}
        with worker_end, stderr_file.open("wb") as errors:
            self._process = subprocess.Popen(
                [*paths.command, "-B", "-s", "-P", "-c", _START, json.dumps(paths.first), settings],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd=scratch if policy else None,
                env={**inherited, **variables, "TMPDIR": scratch, REPLAYING_VARIABLE: "1"},
                pass_fds=[worker_end.fileno()],
                start_new_session=True,
            )
        try:
            send(self._channel, {"replayer": replayer, "options": options, "code": code})
            for listener in socket.recv_fds(self._channel, 1, 1)[1]:
                assert policy
                self._supervisor = Supervisor(listener, policy, self._process.pid)
            self.isolation: Isolation = self._reply(self._import_attempts)
        except (OSError, EOFError):
            cause = shorten(stderr_file.read_text(errors="replace").strip().rpartition("\n")[2], 300)
            self.close()
            why = "the clean room's worker could not start"
            raise NotReplayable(Reason.OTHER_RUNTIME, why, cause) from None
        if options.requires_os_isolation and self.isolation != "os":
            self.close()
            raise CannotConfine("this system cannot confine the job's code")

    @property
    def is_alive(self) -> bool:
        return self._channel.fileno() >= 0

    @property
    def is_blind(self) -> bool:
        return bool(self._supervisor and self._supervisor.is_blind)

    def ask(self, job: Mapping[str, object]) -> Any:
        """Run a replay job, and return its result. May raise NotReplayable."""
        attempts = list(self._import_attempts)
        try:
            send(self._channel, job)
            reply = self._reply(attempts)
        except (OSError, EOFError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if attempts else 1)
            was_killed = self.close() == -signal.SIGKILL  # As the kernel does when memory runs out.
            code = Reason.OUT_OF_MEMORY if was_killed else Reason.RAISED
            why = "the replay's process was killed" if was_killed else "the replay's process ended"
            reply = {"error": why, "blocker": [code, None]}
        if attempts:  # A path can name a person, so it is not in the message.
            why = "the code tried to reach outside the clean room"
            reply = {"error": why, "blocker": [Reason.REACHED_OUT, f"it tried {attempts[0]}"]}
        if "result" in reply:
            return reply["result"]
        if reply["blocker"] is None:
            raise BadInput(reply["error"])
        self.stopped_by = NotReplayable(Reason(reply["blocker"][0]), reply["error"], reply["blocker"][1])
        raise self.stopped_by

    def _reply(self, attempts: list[str]) -> Any:
        """Wait for the worker's next message, and answer its paused system calls meanwhile."""
        poller, deadline = select.poll(), None
        poller.register(self._channel, select.POLLIN)
        if self._supervisor:
            poller.register(self._supervisor.listener, select.POLLIN)
        while deadline is None or time.monotonic() < deadline:
            if time.monotonic() > self.answer_by:
                raise OutOfTime
            ready = dict(poller.poll(200))
            if self._supervisor and ready.get(self._supervisor.listener, 0) & select.POLLIN:
                attempts += filter(None, [self._supervisor.answer()])
            elif self._channel.fileno() in ready:
                if not (isinstance(message := receive(self._channel), dict) and "attempt" in message):
                    return message
                attempts.append(message["attempt"])
            if attempts and deadline is None:
                deadline = time.monotonic() + _GRACE_SECONDS
        raise EOFError

    def close(self) -> int:
        """Kill the worker and its child processes, and return its exit status."""
        if self.is_alive:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._channel.close()
            if self._supervisor:
                os.close(self._supervisor.listener)
        status = self._process.wait()
        self._folder.cleanup()
        return status


def _clean_environment(scratch: str) -> dict[str, str]:
    """Pass on only the variables that choose the locale, the libraries and the devices, and so no credential."""
    return {
        **{name: value for name, value in os.environ.items() if name.startswith(_INHERITED)},
        **dict.fromkeys(("HOME", "POLARS_TEMP_DIR", "POLARS_OOC_SPILL_DIR"), scratch),
        "PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin",
        "USER": USER,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "HF_HUB_OFFLINE": "1",
        "ORT_DISABLE_TELEMETRY": "1",  # torch 2.4 imports ONNX Runtime if it is installed.
    }
