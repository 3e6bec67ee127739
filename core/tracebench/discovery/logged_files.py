"""Find evidence in the files that a run logged."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

from tracebench.discovery import model_libraries, requirements
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import SIDECAR_SUFFIXES, Match, Names
from tracebench.evidence.record import Component, Content, Evidence, Logged, Signal, State
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects

MAX_FILES = 100_000
_LFS_POINTER_SIZES = range(126, 140)
_SHARD = re.compile(r"(?P<stem>.*-)\d{5}(?P<rest>-of-(?P<count>\d{5})\.(?:safetensors|bin|gguf))")
_WEIGHTS = (
    *(".safetensors", ".gguf", ".onnx", ".pt", ".pth", "pytorch_model.bin", ".skops", ".keras", ".h5"),
    *(".faiss", ".hnsw"),
    *model_libraries.PICKLES,
)

ReadFile = Callable[[str, int], bytes]
"""Reads a whole file, given its key and a size limit."""


def _absent_weights(sizes: Mapping[str, int]) -> str | None:
    """Describe any sign of an interrupted upload: an empty weights file, or fewer shards than their names say."""
    shards: Counter[tuple[str, str, int]] = Counter()
    for key, size in sizes.items():
        if not size and key.endswith(_WEIGHTS):
            return f"{key} is empty"
        if "-of-" in key and (shard := _SHARD.fullmatch(key)):
            shards[shard["stem"], shard["rest"], int(shard["count"])] += bool(size)
    for (stem, rest, count), present in shards.items():
        if present < count:
            return f"only {present} of the shards {stem}*{rest} are there"
    return None


def why_incomplete(sizes: Mapping[str, int], read: ReadFile, source: str) -> Evidence | None:
    """Return evidence of empty files, missing shards or Git LFS pointers, or None if there are none."""
    if not any(sizes.values()):
        return Evidence(State.LOST, f"{source} is empty")
    if gap := _absent_weights(sizes):
        return Evidence(State.LOST, f"{source}: {gap}")
    try:
        for key in islice((key for key, size in sizes.items() if size in _LFS_POINTER_SIZES), 20):
            if read(key, max(_LFS_POINTER_SIZES)).startswith(b"version https://git-lfs"):
                return Evidence(State.UNKNOWN, f"{source}: {key} is a Git LFS pointer, not the file")
    except (TraceBenchError, FileNotFoundError) as error:
        return Evidence(State.UNKNOWN, f"{source}: {error}")
    return None


def stored_files(files: Objects, sizes: Mapping[str, int], source: str) -> Evidence:
    def contents() -> Iterator[Content]:
        return (Content(key, size, partial(files.open, key)) for key, size in sizes.items())

    return why_incomplete(sizes, files.read, source) or Evidence(State.STORED, source, contents=contents)


def written_at(files: Objects, keys: Iterable[str], run_end: int | None) -> int | None:
    """Return when the last of these files was written, if the store is a folder.

    A time after the run's end is ignored, since copying a store gives its files new times.
    """
    if run_end is None or not isinstance(files, FolderObjects):
        return None
    try:
        times = [files.path(key).stat().st_mtime_ns // 1000 for key in keys]
    except (OSError, TraceBenchError):
        return None
    return max((time for time in times if time <= run_end), default=None)


def _logged_files(files: Objects, sizes: Mapping[str, int], source: str, run_end: int | None) -> Evidence:
    evidence = stored_files(files, sizes, source)
    if evidence.state is not State.STORED:
        return evidence
    written = written_at(files, sizes, run_end)
    # A trace's time is rounded down to a millisecond.
    logged = None if written is None else Logged(written - 1000, written - 1000)
    return replace(evidence, logged=logged, libraries=model_libraries.packages_for_files(sizes, files.read))


def environment_file(files: Objects, key: str, source: str) -> Evidence:
    try:
        data = files.read(key, requirements.SIZE_LIMIT)
    except FileNotFoundError:
        return Evidence(State.LOST, f"{source} is gone")
    except TraceBenchError as error:
        return Evidence(State.UNKNOWN, str(error))
    return requirements.read_environment(posixpath.basename(key), data, source)


def read_files(
    files: Objects, sizes: Mapping[str, int], names: Names, found: Findings, run_end: int | None = None
) -> None:
    """Add to `found` the evidence of each file whose path matches a component."""
    matched: dict[Match, dict[str, int]] = defaultdict(dict)
    for key, size in sizes.items():
        if match := names.artifact(key):
            matched[match][key] = size
    for match, group in matched.items():
        if match.component is Component.RUNTIME:
            _read_runtime(files, group, match, found)
            continue
        if match.component is Component.INDEX:
            found.signals.add(Signal.RETRIEVAL)
        source = match.describe(name_artifacts(group))
        found.need(match.component, _logged_files(files, group, source, run_end))


def name_artifacts(paths: Collection[str]) -> str:
    more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    return f"artifact {next(iter(paths))}{more}"


def _read_runtime(files: Objects, group: Mapping[str, int], match: Match, found: Findings) -> None:
    by_path = {
        key: environment_file(files, key, f"artifact {key}")
        if key.endswith((".txt", ".yaml", ".yml", ".lock"))
        else stored_files(files, {key: size}, match.describe(f"artifact {key}"))
        for key, size in group.items()
    }
    # Prefer a lock file, since it pins what the requirements beside it may leave unpinned.
    locks = [each for key, each in by_path.items() if key.endswith(".lock") and each.state is State.STORED]
    found.need(Component.RUNTIME, *(locks or by_path.values()))


def files_by_base_name(
    files: Objects, sizes: Mapping[str, int], run_end: int | None = None
) -> dict[str, Callable[[], Evidence]]:
    """Index the run's files and top-level folders by base name, to match the paths in its params."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for key, size in sizes.items():
        if key.endswith(SIDECAR_SUFFIXES):
            continue
        for name in {posixpath.basename(key), key.split("/")[0]}:
            groups[name][key] = size
    return {
        name: partial(_logged_files, files, group, f"artifact {name} (inferred from a logged path)", run_end)
        for name, group in groups.items()
    }
