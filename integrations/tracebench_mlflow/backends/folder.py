"""Read an old `mlruns/` folder as plain files. MLflow either refuses such a folder or writes to it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml

from tracebench.adapter import (
    BadInput,
    FolderObjects,
    Objects,
    TraceBenchError,
    Unreachable,
    decode,
    durable,
    instants,
    is_safe_key,
)
from tracebench_mlflow.backends.artifact_paths import find_folder, local_path
from tracebench_mlflow.backends.interface import (
    HOLDER,
    Dataset,
    Experiment,
    ListingBackend,
    LoggedModel,
    Registered,
    Run,
    Trace,
    Version,
    from_millis,
)
from tracebench_mlflow.backends.repository import open_repository

_FILE_LIMIT = 16 << 20
_HOLDER_EXPERIMENT = "872232362400000001"
_FAILED = "3"
# Every scalar stays text: an id such as 012e4 is no number.
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def _yaml(file: Path) -> dict[str, Any]:
    document = yaml.load(decode(file.read_bytes()), _Loader)
    if not isinstance(document, dict):
        raise ValueError(f"{file.name} holds no fields")
    return {key: None if value in ("null", "~") else value for key, value in document.items()}


def _values(folder: Path) -> dict[str, str]:
    files = FolderObjects(folder)
    return {
        key: files.read(key, _FILE_LIMIT).decode(errors="replace")
        for key, _ in files.walk()
        if key != ".DS_Store"
    }


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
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
            with _reading(folder):
                return self._read_run(folder)
        except Unreachable as error:
            if isinstance(error.__cause__, OSError):
                raise
            raise BadInput(f"run {run_id} is malformed: {error}") from error

    def _read_run(self, folder: Path) -> Run:
        meta, tags = _yaml(folder / "meta.yaml"), _values(folder / "tags")
        inputs = [_yaml(file) for file in sorted(folder.glob("inputs/*/meta.yaml"))]
        return Run(
            id=folder.name,
            experiment=folder.parent.name,
            name=tags.get("mlflow.runName") or meta.get("run_name") or meta.get("name") or "",
            started=from_millis(meta["start_time"]),
            ended=from_millis(meta.get("end_time")) or None,
            deleted=meta.get("lifecycle_stage") == "deleted" or folder.parent.parent.name == ".trash",
            artifact_uri=str(meta.get("artifact_uri") or folder / "artifacts"),
            params=_values(folder / "params"),
            tags=tags,
            model_inputs=tuple(each["source_id"] for each in inputs if each["source_type"] == "MODEL"),
            model_outputs=tuple(sorted(each.parent.name for each in folder.glob("outputs/*/meta.yaml"))),
            datasets=tuple(
                _dataset(folder.parent, each) for each in inputs if each["source_type"] == "DATASET"
            ),
        )

    def logged_model(self, model_id: str) -> LoggedModel | None:
        folder = self._find(f"models/{model_id}") if is_safe_key(model_id) else None
        if folder is None or not (folder / "meta.yaml").exists():
            return None
        with _reading(folder):
            meta = _yaml(folder / "meta.yaml")
            if meta.get("lifecycle_stage") == "deleted":
                return None
            return LoggedModel(
                id=model_id,
                name=meta["name"],
                location=str(meta.get("artifact_location") or folder / "artifacts"),
                run_id=meta.get("source_run_id"),
                failed=meta.get("status") == _FAILED,
                params=_values(folder / "params"),
                tags=_values(folder / "tags"),
            )

    def registered(self, name: str) -> Registered | None:
        folder = self._root / "models" / name
        if len(name.encode()) > 255 or not is_safe_key(name) or not (folder / "meta.yaml").is_file():
            return None
        with _reading(folder):
            versions = map(_version, folder.glob("version-*/meta.yaml"))
            return Registered(
                name=name,
                updated=from_millis(_yaml(folder / "meta.yaml")["last_updated_timestamp"]),
                aliases={alias: int(number) for alias, number in _values(folder / "aliases").items()},
                versions={each.number: each for each in versions if each.stage != "Deleted_Internal"},
            )

    @cached_property
    def _traces_by_run(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for experiment in self._experiments():
            for link in sorted(experiment.glob("traces/*/request_metadata/mlflow.sourceRun")):
                with _reading(link):
                    found[decode(link.read_bytes()).strip()].append(link.parent.parent)
        return dict(found)

    def traces(self, run_id: str, with_spans: bool = True) -> Iterator[Trace]:
        traces = map(_trace, self._traces_by_run.get(run_id, ()))
        yield from sorted(traces, key=lambda each: -each.time)  # Newest first, as a server lists them.

    def traced(self, run_ids: Sequence[str]) -> set[str]:
        try:
            return self._traces_by_run.keys() & run_ids
        except TraceBenchError:
            return set(run_ids)

    def experiments(self) -> list[Experiment]:
        def name_of(folder: Path) -> str:
            with suppress(TraceBenchError), _reading(folder):
                return str(_yaml(folder / "meta.yaml")["name"])
            return folder.name

        return [Experiment(folder.name, name_of(folder)) for folder in self._experiments()]

    def pages(self, experiments: Sequence[str], query: str | None) -> Iterator[list[Run]]:
        if query:
            raise BadInput(
                "--filter needs a server or a database: for folders use --tag, --name, --since and --until"
            )
        for experiment in (each for each in self._experiments() if each.name in experiments):
            with _reading(experiment):
                names = sorted(name for name in os.listdir(experiment) if re.fullmatch(r"[0-9a-f]{32}", name))
            yield from ([self._listed(experiment / name)] for name in names)

    def by_ids(self, run_ids: Sequence[str]) -> list[Run]:
        return [self._listed(folder) for folder in map(self._find, run_ids) if folder]

    def _listed(self, folder: Path) -> Run:
        try:
            with _reading(folder):
                return self._read_run(folder)
        except TraceBenchError as error:
            started = int(folder.stat().st_mtime * 1e6)
            return Run(
                folder.name, folder.parent.name, "", started, None, False, "", {}, {}, (), (), (), str(error)
            )

    def files(self, uri: str) -> Objects:
        if (path := local_path(uri)) is None:
            return open_repository(uri, self.address)
        return FolderObjects(find_folder(path, store=self._root))

    def holder_run(self, near: Run) -> Run:
        experiment = self._root / _HOLDER_EXPERIMENT
        for folder in sorted(experiment.glob("*/meta.yaml")):
            if (run := self.run(folder.parent.name)) and not run.deleted:
                return run
        folder, now = experiment / uuid4().hex, instants.now() // 1000
        for name in ("artifacts", "metrics", "params", "tags"):
            durable.make_folder(folder / name)
        shared = {"experiment_id": experiment.name, "lifecycle_stage": "active"}
        times = {"creation_time": now, "last_update_time": now}
        described = {**shared, **times, "name": HOLDER, "artifact_location": experiment.as_uri()}
        durable.write(experiment / "meta.yaml", yaml.safe_dump(described).encode())
        described = {
            **shared,
            "run_id": folder.name,
            "run_uuid": folder.name,
            "run_name": HOLDER,
            "user_id": "tracebench",
        }
        described |= {
            "artifact_uri": (folder / "artifacts").as_uri(),
            "status": 3,
            "start_time": now,
            "end_time": now,
        }
        durable.write(folder / "meta.yaml", yaml.safe_dump(described).encode())
        return self._read_run(folder)

    def set_tags(self, run: Run, tags: Mapping[str, str | None]) -> None:
        files = FolderObjects(self._root / run.experiment / run.id / "tags")
        for name, value in tags.items():
            if value is None:
                files.delete(name)
            else:
                files.put(name, value.encode())


def _dataset(experiment: Path, link: Mapping[str, Any]) -> Dataset:
    file = experiment / "datasets" / link["source_id"] / "meta.yaml"
    meta = _yaml(file) if file.is_file() else {}
    context = (link.get("tags") or {}).get("mlflow.data.context", "")
    return Dataset(meta.get("name", link["source_id"]), meta.get("digest", ""), context)


def _version(file: Path) -> Version:
    meta = _yaml(file)
    return Version(
        number=int(meta["version"]),
        created=from_millis(meta["creation_timestamp"]),
        stage=meta.get("current_stage") or "None",
        source=meta.get("source") or "",
        run_id=meta.get("run_id") or None,
        tags=_values(file.parent / "tags"),
    )


def _trace(folder: Path) -> Trace:
    try:
        with _reading(folder):
            info = _yaml(folder / "trace_info.yaml")
            is_v2 = "timestamp_ms" in info
            time = from_millis(info["timestamp_ms"]) if is_v2 else instants.parse(info["request_time"])
            finished = (info.get("state") or info.get("status")) != "IN_PROGRESS"
            return Trace(
                folder.name, time, finished, _values(folder / "request_metadata"), _values(folder / "tags")
            )
    except TraceBenchError as error:
        return Trace(folder.name, int(folder.stat().st_mtime * 1e6), True, {}, {}, unreadable=str(error))
