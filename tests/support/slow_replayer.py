"""A third party's replayer, which a test can hold in mid-replay. Its model answers "answer" to everything."""

import os
import signal
import time
from pathlib import Path

from tracebench.replay.interface import Replayer, Result

INSTALLED = f"[tracebench.replayers]\nslow = {__name__}:SlowReplayer\n"


class SlowReplayer(Replayer):
    def replay(self, artifacts, batch):
        [(request, output, _)], signals = batch, Path(os.environ["REPLAY_SIGNALS"])
        (signals / f"began-{request}.{os.getpid()}").touch()
        if output == "fatal":
            os.kill(os.getpid(), signal.SIGKILL)
        while (signals / f"hold-{request}").exists():
            time.sleep(0.05)
        (signals / f"ended-{request}.{os.getpid()}").touch()
        return [Result("exact" if output == "answer" else "diverged", output="answer")]
