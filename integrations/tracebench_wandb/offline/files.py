"""TraceBench's attachments in a run's folders. They are under `files/`, so they move and upload with the run."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tracebench.store import durable
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Change, Objects
from tracebench_wandb.evidence.source import NAMESPACE
from tracebench_wandb.run import BLOBS_FOLDER


def attachments_in(folder: Path) -> FolderObjects:
    return FolderObjects(folder / "files" / NAMESPACE)


def link(source: Path, target: Path, make: Callable[[Path, Path], None] = os.link) -> bool:
    """Link `target` to `source` atomically. Return False if the file system cannot."""
    durable.make_folder(target.parent)
    staged = durable.temporary_name(target.parent)
    try:
        make(source, staged)
    except OSError:
        return False
    durable.move_into_place(staged, target)
    with suppress(FileNotFoundError):  # Renaming one link of a file over another does nothing.
        staged.unlink()
    return True


class FolderAttachments(Objects):
    """The attachments in all the folders of a resumed run, as one collection. A new file goes into the last folder."""

    def __init__(self, folders: Sequence[Path], on_change: Callable[[Path], None]) -> None:
        self._layers, self._on_change = [attachments_in(folder) for folder in reversed(folders)], on_change
        self.location = self._layers[0].location

    def _layer(self, key: str) -> FolderObjects:
        return next((each for each in self._layers if each.size(key) is not None), self._layers[0])

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        sizes = {key: size for layer in reversed(self._layers) for key, size in layer.walk(folder)}
        return iter(sizes.items())

    def size(self, key: str) -> int | None:
        return self._layer(key).size(key)

    def open(self, key: str) -> BinaryIO:
        return self._layer(key).open(key)

    def place(self, key: str) -> str:
        return self._layer(key).place(key)

    def _layer_to_write(self, key: str) -> FolderObjects:
        return self._layer(key)

    def put_file(self, key: str, source: Path) -> None:
        layer = self._layer_to_write(key)
        if not self._try_link(key, source, layer.path(key)):
            layer.put_file(key, source)
        self._on_change(layer.path(key))

    def _try_link(self, key: str, source: Path, target: Path) -> bool:
        """Hard-link a blob instead of copying it. It never changes, so every run on this disk can share one copy."""
        return key.startswith(f"{BLOBS_FOLDER}/") and link(source, target)

    def _layers_with(self, key: str) -> list[FolderObjects]:
        return [each for each in self._layers if each.size(key) is not None]

    def edit(self, key: str, change: Change, scratch: Path) -> bool:
        for layer in self._layers_with(key):
            layer.edit(key, change, scratch)
            self._on_change(layer.path(key))
        return True

    def remove_leftovers(self, folder: str) -> None:
        for layer in self._layers:
            layer.remove_leftovers(folder)

    def delete(self, key: str) -> None:
        for layer in self._layers_with(key):
            layer.delete(key)
            self._on_change(layer.path(key))
