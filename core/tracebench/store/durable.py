"""Atomic writes: after a crash, the target has either its old contents or its new ones."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

TEMPORARY_PREFIX = ".tracebench-tmp-"


def temporary_name(folder: Path) -> Path:
    return folder / f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"


def sync_folder(folder: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync_folder(folder.parent)


@contextmanager
def synced_file(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    with open(path, "xb", 1 << 18, opener=lambda name, flags: os.open(name, flags, mode)) as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def move_into_place(staged: Path, target: Path) -> None:
    make_folder(target.parent)
    os.replace(staged, target)
    sync_folder(target.parent)


def exchange(staged: Path, target: Path) -> None:
    """Swap a staged folder with `target`. The old folder, if any, ends up at `staged`."""
    if not target.exists():
        return move_into_place(staged, target)
    import ctypes

    working_folder, swap = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if not rename or rename(working_folder, bytes(staged), working_folder, bytes(target), swap):
        # There is no atomic swap. A kill between these renames leaves the old folder whole at `aside`.
        os.rename(target, aside := target.with_name(f"{target.name}.replaced-{os.urandom(4).hex()}"))
        os.rename(staged, target)
        os.rename(aside, staged)
    return sync_folder(target.parent)


@contextmanager
def replacing(target: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a stream whose contents replace `target` when the block ends without an error."""
    make_folder(target.parent)
    staged = temporary_name(target.parent)
    try:
        with synced_file(staged, mode) as stream:
            yield stream
        move_into_place(staged, target)
    finally:
        staged.unlink(missing_ok=True)


def write(target: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(target, mode) as stream:
        stream.write(data)
