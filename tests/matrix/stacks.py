"""Builds a job's environment, and checks that installing TraceBench into it changes no version."""

import json
import shutil
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
_ONE_CONDA = threading.Lock()  # Two at once would write to the same package cache.
_FREEZE = """
import importlib.metadata, json
print(json.dumps({each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}))
"""


class Failed(Exception):
    """A step of the matrix failed. The message says which."""


def run(*command: object) -> None:
    if subprocess.run(list(map(str, command)), cwd=ROOT).returncode:
        raise Failed(f"this command failed: {' '.join(map(str, command))}")


def freeze(python: Path) -> dict[str, str]:
    return json.loads(subprocess.check_output([python, "-I", "-c", _FREEZE]))


def require_unchanged(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    changes = [
        f"{name} {version} -> {after.get(name, 'removed')}"
        for name, version in sorted(before.items())
        if after.get(name) != version
    ]
    if changes:
        raise Failed(f"installing TraceBench changed the job's environment: {', '.join(changes)}")


def find_conda() -> str:
    if found := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        return found
    raise Failed("it needs micromamba, mamba or conda on PATH, to get each Python with a CPU build of torch")


@dataclass(frozen=True)
class Stack:
    """One set of versions. Python and torch come from conda-forge, and the rest from `NAME.txt`."""

    name: str
    from_conda: tuple[str, ...]
    options: tuple[str, ...]
    """How uv chooses the versions that `NAME.txt` leaves open."""

    @property
    def prefix(self) -> Path:
        return ROOT / ".venv/matrix" / self.name

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    def build(self) -> None:
        """Make the environment, unless it was made from the same files."""
        sources = (
            ROOT / "pyproject.toml",
            ROOT / "constraints.txt",
            HERE / f"{self.name}.txt",
            Path(__file__),
        )
        recipe, built = "".join(each.read_text() for each in sources), self.prefix / "built"
        if built.exists() and built.read_text() == recipe:
            return
        conda = find_conda()
        shutil.rmtree(self.prefix, ignore_errors=True)
        channel = ("--override-channels", "--channel", "conda-forge")
        with _ONE_CONDA:
            run(
                conda,
                "create",
                "--quiet",
                "--yes",
                "--prefix",
                self.prefix,
                *channel,
                "pip",
                *self.from_conda,
            )
        run(self.python, "-m", "pip", "install", "--quiet", "--root-user-action=ignore", "uv")
        self._install("-r", HERE / f"{self.name}.txt", *self.options)
        before = freeze(self.python)
        self._install("-e", ".[mlflow,wandb,torch]")
        require_unchanged(before, freeze(self.python))
        print(f"{self.name}: installing TraceBench changed none of {len(before)} packages", flush=True)
        self.add("pytest", "hypothesis")
        built.write_text(recipe)

    def add(self, *packages: str) -> None:
        """Install what the tests need, and keep every version that is there."""
        self._install(*packages, kept=tuple(freeze(self.python).keys() - {"tracebench"}))

    def _install(self, *arguments: object, kept: tuple[str, ...] = ("torch",)) -> None:
        """torch is always kept, since another would be gigabytes of CUDA. A need for one fails here."""
        versions, pins = freeze(self.python), self.prefix / "kept.txt"
        pins.write_text("".join(f"{name}=={versions[name]}\n" for name in kept))
        run(
            self.prefix / "bin/uv",
            "pip",
            "install",
            "--quiet",
            "--python",
            self.python,
            "-c",
            pins,
            *arguments,
        )


def _newest_pins() -> tuple[str, ...]:
    """The pins of constraints.txt, less that of torch, which conda-forge has not built for Python 3.13."""
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    return tuple(line for line in lines if line.startswith(("mlflow==", "transformers==", "wandb==")))


_RELEASED_LATER = {
    "huggingface-hub": "2025-08-02",
    "peft": "2025-08-02",
    "tokenizers": "2025-10-20",
    "transformers": "2025-10-20",
    "wandb": "2026-07-01",
}
OLDEST = Stack(
    "oldest",
    ("python=3.11", "pytorch=2.4.1=cpu_generic*", "numpy=1.26.4"),
    (
        "--exclude-newer=2025-06-15",  # The week of MLflow 3.1.0.
        *(f"--exclude-newer-package={name}={day}" for name, day in _RELEASED_LATER.items()),
    ),
)
NEWEST = Stack("newest", ("python=3.13", "pytorch=2.14.1=cpu*"), _newest_pins())
STACKS = {each.name: each for each in (OLDEST, NEWEST)}
