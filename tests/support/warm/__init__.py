"""Starts Python processes by forking a server that has already imported their libraries.

Importing MLflow, scikit-learn or transformers takes longer than most tests' jobs. A warm process is still a process
of its own, with its own environment, exit and confinement. But its libraries were imported before TraceBench began to
watch or confine it, so a test of imports or of start-up uses the `cold` marker, which gives it ordinary processes.
"""

import atexit
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

from tests.support.warm.client import start_settings
from tracebench.replay.room.process import Room

HERE = Path(__file__).parent
_JOB = ("tracebench.capture.session", "tracebench.capture.job", "tracebench.cli.main", "jinja2")
_ROOM = ("tracebench.replay.room.worker", "tracebench.replay.room.kernel", "tracebench.replay.predictions")
_LIBRARIES = {
    "pandas|mlflow|sklearn": ("pandas",),
    "mlflow": (
        "mlflow.pyfunc",
        "mlflow.store.tracking.sqlalchemy_store",
        "mlflow.store.model_registry.sqlalchemy_store",
        "mlflow.utils.requirements_utils:_init_packages_to_modules_map",
        "git",
        "tracebench_mlflow.autolog.hooks",
        "tracebench_mlflow.backends.databases:_migrations",
        "tracebench_mlflow.replayer",
    ),
    "sklearn|xgboost|lightgbm": ("sklearn.linear_model", "skops.io"),
    "torch|transformers": ("torch", "torch._dynamo"),
    "transformers": (
        "transformers.modeling_utils",
        "transformers.generation.utils",
        "transformers.models.auto.modeling_auto",
    ),
    "openai": ("openai", "openai.resources"),
}
"""The modules to import for a process whose source names a library. `MODULE:FUNCTION` also fills a slow cache.

wandb is left out: its import makes a temporary folder, which the first fork to exit would remove.
"""
_COLD = "TESTS_COLD"
_FIRST_ENVIRONMENT = dict(os.environ)


def python(*sources, base=_JOB):
    """Return the command to use in place of `[sys.executable]`. `sources` are the texts that the process will run."""
    if _COLD in os.environ or sys.platform != "linux":
        return [sys.executable]
    text = " ".join(map(str, sources))
    return _client((base, *(names for word, names in _LIBRARIES.items() if re.search(word, text))))


@cache
def _client(layers):
    """Start the server for these groups of modules, as a fork of the server for all the groups but the last."""
    if not layers:
        return [sys.executable]
    folder = tempfile.TemporaryDirectory(prefix="warm-")
    address = f"{folder.name}/socket"
    server = subprocess.Popen(
        [*_client(layers[:-1]), "-P", "-c", (HERE / "server.py").read_text(), address, *layers[-1]],
        cwd=folder.name,
        env=_FIRST_ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(folder.cleanup)
    atexit.register(server.stdin.close)
    assert server.stdout.readline() == b"ready\n", f"the fork server for {layers[-1]} did not start"
    return [sys.executable, "-I", "-S", str(HERE / "client.py"), address, start_settings(_FIRST_ENVIRONMENT)]


def cold():
    """Return a context manager within which every new process is an ordinary one."""
    return patch.dict(os.environ, {_COLD: "1"})


def room(replayer, options, artifacts, code, variables, paths):
    """Open a clean room with a warm worker, unless the worker runs in a rebuilt environment."""
    if paths.command == [sys.executable]:
        texts = [file.read_text(errors="replace") for file in artifacts.rglob("*") if _names_libraries(file)]
        library = "transformers" if replayer == "torch" else replayer
        # joblib must be imported inside the room, to learn that it has no semaphores there.
        if not any('"threads": true' in text for text in texts):
            paths = paths._replace(command=python(library, *texts, base=_ROOM))
    return Room(replayer, options, artifacts, code, variables, paths)


def _names_libraries(file):
    return file.suffix == ".py" or file.name in ("MLmodel", "call.json", "model.json", "application.json")
