"""Read an old `mlruns/` folder as plain files. MLflow either refuses such a folder or writes to it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml

from tracebench.errors import BadInput, TraceBenchError, Unreachable
from tracebench.store import durable, instants
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects, is_safe_key
from tracebench.text.user_files import decode
from tracebench_mlflow.backends.artifact_paths import find_folder, local_path
from tracebench_mlflow.backends.interface import (
    HOLDER_RUN_NAME,
    MODEL_ID,
    SOURCE_RUN,
    Dataset,
    Experiment,
    ListingBackend,
    LoggedModel,
    Registered,
    Run,
    Trace,
    Traces,
    Version,
    from_millis,
)
from tracebench_mlflow.backends.repository import open_repository

_FILE_LIMIT = 16 << 20
_HOLDER_EXPERIMENT = "872232362400000001"
_FAILED = "3"  # The status of a logged model.
# Every scalar stays text: an id such as 012e4 must not become a number.
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def _read_yaml(file: Path) -> dict[str, Any]:
    document = yaml.load(decode(file.read_bytes()), _Loader)
    if not isinstance(document, dict):
        raise ValueError(f"{file.name} holds no fields")
    return {key: None if value in ("null", "~") else value for key, value in document.items()}


def _read_values(folder: Path) -> dict[str, str]:
    files = FolderObjects(folder)
    return {
        key: files.read(key, _FILE_LIMIT).decode(errors="replace")
        for key, _ in files.walk()
        if key != ".DS_Store"
    }


@contextmanager
def _folder_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except TraceBenchError:
        raise
    except (OSError, yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unreachable(f"cannot read {folder}: {error!s}") from error


class FolderBackend(ListingBackend):
    """A backend over an `mlruns/` folder, which needs no MLflow installed."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self.address = str(self._root)
        self.all_traces = _FolderTraces(self._experiments)

    def _experiments(self) -> list[Path]:
        folders = [*self._root.glob("*"), *self._root.glob(".trash/*")]
        return sorted(each for each in folders if each.is_dir() and each.name not in ("models", ".trash"))

    def _find(self, inside: str) -> Path | None:
        return next((each / inside for each in self._experiments() if (each / inside).is_dir()), None)

    def run_ids(self, prefix: str) -> list[str]:
        found = (run.name for experiment in self._experiments() for run in experiment.glob(f"{prefix}*"))
        return sorted(name for name in found if len(name) == 32)

    def run(self, run_id: str) -> Run | None:
        folder = self._find(run_id) if run_id.isalnum() else None
        if folder is None:
            return None
        if not (folder / "meta.yaml").is_file():
            raise BadInput(f"run {run_id} has no meta.yaml in {folder}, so it cannot be dated or audited")
        try:
            with _folder_errors(folder):
                return self._read_run(folder)
        except Unreachable as error:
            if isinstance(error.__cause__, OSError):
                raise
            raise BadInput(f"run {run_id} is malformed: {error}") from error

    def _read_run(self, folder: Path) -> Run:
        meta, tags = _read_yaml(folder / "meta.yaml"), _read_values(folder / "tags")
        inputs = [_read_yaml(file) for file in sorted(folder.glob("inputs/*/meta.yaml"))]
        datasets = (_dataset(folder.parent, each) for each in inputs if each["source_type"] == "DATASET")
        return Run(
            id=folder.name,
            experiment=folder.parent.name,
            name=tags.get("mlflow.runName") or meta.get("run_name") or meta.get("name") or "",
            started=from_millis(meta["start_time"]),
            ended=from_millis(meta.get("end_time")) or None,
            deleted=meta.get("lifecycle_stage") == "deleted" or folder.parent.parent.name == ".trash",
            artifact_uri=str(meta.get("artifact_uri") or folder / "artifacts"),
            params=_read_values(folder / "params"),
            tags=tags,
            model_inputs=tuple(each["source_id"] for each in inputs if each["source_type"] == "MODEL"),
            model_outputs=tuple(sorted(each.parent.name for each in folder.glob("outputs/*/meta.yaml"))),
            datasets=tuple(datasets),
            metrics=tuple(sorted(key for key, _ in FolderObjects(folder / "metrics").walk())),
        )

    def logged_model(self, model_id: str) -> LoggedModel | None:
        folder = self._find(f"models/{model_id}") if is_safe_key(model_id) else None
        if folder is None or not (folder / "meta.yaml").exists():
            return None
        with _folder_errors(folder):
            meta = _read_yaml(folder / "meta.yaml")
            if meta.get("lifecycle_stage") == "deleted":
                return None
            return LoggedModel(
                id=model_id,
                name=meta["name"],
                location=str(meta.get("artifact_location") or folder / "artifacts"),
                run_id=meta.get("source_run_id"),
                failed=meta.get("status") == _FAILED,
                params=_read_values(folder / "params"),
                tags=_read_values(folder / "tags"),
            )

    def registered(self, name: str) -> Registered | None:
        folder = self._root / "models" / name
        if len(name.encode()) > 255 or not is_safe_key(name) or not (folder / "meta.yaml").is_file():
            return None
        with _folder_errors(folder):
            versions = map(_version, folder.glob("version-*/meta.yaml"))
            return Registered(
                name=name,
                updated=from_millis(_read_yaml(folder / "meta.yaml")["last_updated_timestamp"]),
                aliases={alias: int(number) for alias, number in _read_values(folder / "aliases").items()},
                versions={each.number: each for each in versions if each.stage != "Deleted_Internal"},
            )

    def experiments(self) -> list[Experiment]:
        def name_of(folder: Path) -> str:
            with suppress(TraceBenchError), _folder_errors(folder):
                return str(_read_yaml(folder / "meta.yaml")["name"])
            return folder.name

        return [Experiment(folder.name, name_of(folder)) for folder in self._experiments()]

    def pages(self, experiments: Sequence[str], query: str | None) -> Iterator[list[Run]]:
        if query:
            raise BadInput(
                "--filter needs a server or a database: for folders use --tag, --name, --since and --until"
            )
        for experiment in (each for each in self._experiments() if each.name in experiments):
            with _folder_errors(experiment):
                names = sorted(name for name in os.listdir(experiment) if re.fullmatch(r"[0-9a-f]{32}", name))
            yield from ([self._run_or_placeholder(experiment / name)] for name in names)

    def by_ids(self, run_ids: Sequence[str]) -> list[Run]:
        return [self._run_or_placeholder(folder) for folder in map(self._find, run_ids) if folder]

    def _run_or_placeholder(self, folder: Path) -> Run:
        try:
            with _folder_errors(folder):
                return self._read_run(folder)
        except TraceBenchError as error:
            started = int(folder.stat().st_mtime * 1e6)
            placeholder = Run(
                folder.name, folder.parent.name, "", started, None, False, "", {}, {}, (), (), ()
            )
            return replace(placeholder, unreadable=str(error))

    def files(self, uri: str) -> Objects:
        if (path := local_path(uri)) is None:
            return open_repository(uri, self.address)
        return FolderObjects(find_folder(path, mlruns=self._root))

    def holder_run(self, run: Run) -> Run:
        experiment = self._root / _HOLDER_EXPERIMENT
        for folder in sorted(experiment.glob("*/meta.yaml")):
            if (holder := self.run(folder.parent.name)) and not holder.deleted:
                return holder
        now = instants.now() // 1000
        meta = {"experiment_id": experiment.name, "lifecycle_stage": "active", "name": HOLDER_RUN_NAME}
        times = {"creation_time": now, "last_update_time": now}
        document = {**meta, **times, "artifact_location": experiment.as_uri()}
        durable.write(experiment / "meta.yaml", yaml.safe_dump(document).encode())
        return self.create_run(experiment.name, HOLDER_RUN_NAME, {}, instants.now())

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str], time: int) -> Run:
        if not (self._root / experiment).is_dir():
            raise BadInput(
                f"experiment {experiment} is deleted, so nothing can be attached: restore it first"
            )
        folder, now = self._root / experiment / uuid4().hex, time // 1000
        for inner in ("artifacts", "metrics", "params", "tags"):
            durable.make_folder(folder / inner)
        for tag, value in tags.items():
            durable.write(folder / "tags" / tag, value.encode())
        meta = {
            "experiment_id": experiment,
            "lifecycle_stage": "active",
            "run_id": folder.name,
            "run_uuid": folder.name,
            "run_name": name,
            "user_id": "tracebench",
            "artifact_uri": (folder / "artifacts").as_uri(),
            "status": 3,
            "start_time": now,
            "end_time": now,
        }
        durable.write(folder / "meta.yaml", yaml.safe_dump(meta).encode())
        return self._read_run(folder)

    def runs_with_tag(self, experiment: str, tag: str, value: str) -> list[Run]:
        folders = (each for each in self._experiments() if each.name == experiment)
        files = (file for folder in folders for file in folder.glob(f"*/tags/{tag}"))
        runs = (self._run_or_placeholder(file.parent.parent) for file in files)
        return sorted((run for run in runs if run.tags.get(tag) == value), key=attrgetter("started", "id"))

    def set_tags(self, run: Run, tags: Mapping[str, str | None]) -> None:
        files = FolderObjects(self._root / run.experiment / run.id / "tags")
        for name, value in tags.items():
            if value is None:
                files.delete(name)
            else:
                files.put(name, value.encode())


class _FolderTraces(Traces):
    """The traces in an `mlruns/` folder. Their spans are all in files."""

    def __init__(self, experiments: Callable[[], list[Path]]) -> None:
        self._experiments = experiments
        self._indexes: dict[str, dict[str, list[Path]]] = {}

    def _index(self, key: str) -> dict[str, list[Path]]:
        if key not in self._indexes:
            index = defaultdict(list)
            for experiment in self._experiments():
                for link in sorted(experiment.glob(f"traces/*/request_metadata/{key}")):
                    with _folder_errors(link):
                        index[decode(link.read_bytes()).strip()].append(link.parent.parent)
            self._indexes[key] = dict(index)
        return self._indexes[key]

    def one(self, trace_id: str) -> Trace | None:
        folders = (each / "traces" / trace_id for each in self._experiments())
        return next((_trace(each) for each in folders if each.is_dir()), None)

    def of_run(self, run_id: str) -> Iterator[Trace]:
        return _newest_first(self._index(SOURCE_RUN).get(run_id, ()))

    def of_model(self, model_id: str, limit: int) -> list[Trace]:
        return list(_newest_first(self._index(MODEL_ID).get(model_id, [])[:limit]))

    def of_experiment(self, experiment: str, during: range | None = None) -> Iterator[Trace]:
        """Yield the traces unsorted, so that they need not be kept in memory."""
        for folder in (each / "traces" for each in self._experiments() if each.name == experiment):
            with _folder_errors(folder), suppress(FileNotFoundError), os.scandir(folder) as entries:
                traces = (_trace(Path(each)) for each in entries if each.is_dir())
                yield from (each for each in traces if during is None or each.time in during)

    def traced(self, run_ids: Sequence[str]) -> set[str]:
        try:
            return self._index(SOURCE_RUN).keys() & run_ids
        except TraceBenchError:
            return set(run_ids)


def _newest_first(folders: Iterable[Path]) -> Iterator[Trace]:
    return iter(sorted(map(_trace, folders), key=lambda each: -each.time))


def _dataset(experiment: Path, link: Mapping[str, Any]) -> Dataset:
    file = experiment / "datasets" / link["source_id"] / "meta.yaml"
    meta = _read_yaml(file) if file.is_file() else {}
    context = (link.get("tags") or {}).get("mlflow.data.context", "")
    return Dataset(meta.get("name", link["source_id"]), meta.get("digest", ""), context)


def _version(file: Path) -> Version:
    meta = _read_yaml(file)
    return Version(
        number=int(meta["version"]),
        created=from_millis(meta["creation_timestamp"]),
        stage=meta.get("current_stage") or "None",
        source=meta.get("source") or "",
        run_id=meta.get("run_id") or None,
        tags=_read_values(file.parent / "tags"),
    )


def _trace(folder: Path) -> Trace:
    make_trace = partial(Trace, folder.name, folder.parent.parent.name)
    try:
        with _folder_errors(folder):
            info = _read_yaml(folder / "trace_info.yaml")
            is_v2 = "timestamp_ms" in info
            time = from_millis(info["timestamp_ms"]) if is_v2 else instants.parse(info["request_time"])
            finished = (info.get("state") or info.get("status")) != "IN_PROGRESS"
            return make_trace(
                time, finished, _read_values(folder / "request_metadata"), _read_values(folder / "tags")
            )
    except TraceBenchError as error:
        return make_trace(int(folder.stat().st_mtime * 1e6), True, {}, {}, unreadable=str(error))
