"""The mode of this process: recording or replaying. Code that must behave differently in a replay asks this one object."""

import os
import tempfile
from pathlib import Path

from tracebench.process.session import SessionState

REPLAYING_VARIABLE = "TRACEBENCH_REPLAYING"
"""Hands the mode down to child processes."""


class Mode(SessionState):
    """A process records until it is told to replay. A replay's own model calls are never recorded as decisions."""

    def __init__(self) -> None:
        self.is_replay = REPLAYING_VARIABLE in os.environ
        self.answers_steps = False
        """Whether steps are answered from a record. No step may then run live, even outside a decision."""
        self.capsule_folder = ""
        """The folder into which the capsule was unpacked."""
        self.mirror_root = ""
        """The folder below which each sealed file is put back at its recorded path."""
        self.loaded_folders: dict[str, Path] = {}
        """For each URI that the job loaded from its tracker, the folder with the sealed copy."""

    def start_replaying(self) -> None:
        self.is_replay, os.environ[REPLAYING_VARIABLE] = True, "1"

    def start_answering_steps(self, capsule_folder: Path) -> None:
        self.answers_steps, self.capsule_folder = True, str(capsule_folder)
        self.mirror_root = os.path.join(tempfile.gettempdir(), "root")

    def mirror_path(self, path: str) -> str:
        """Return the place in the mirror of a recorded absolute path. While recording, that is the path itself."""
        return path if f"{path}/".startswith(f"{self.mirror_root}/") else self.mirror_root + path

    def recorded_path(self, path: str) -> str:
        """Undo `mirror_path`."""
        return (path.removeprefix(self.mirror_root) or "/") if self.mirror_root else path
