"""Loads the local models of a replayed decision from its capsule and, for `compare`, the candidate model."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracebench.capture.job import JobCapture
from tracebench.process.plugins import plugins
from tracebench.replay.interface import ReplayOptions, load_replayer
from tracebench.replay.predictions import PredictionReplayer
from tracebench.steps.context import at_position, outermost_call

_MODELS_CACHED = 16


class SealedModels:
    """Loads models from the unpacked capsule, and caches the latest few."""

    def __init__(self, options: ReplayOptions, capsule_folder: Path) -> None:
        self._options, self._capsule_folder = options, capsule_folder
        self._cache: dict[str, Any] = {}
        JobCapture.current().watch_models()

    def load(self, tree: str, replayer_name: str, call: dict[str, Any]) -> Any:
        if (key := f"{tree} {call}") not in self._cache:
            if len(self._cache) >= _MODELS_CACHED:
                del self._cache[next(iter(self._cache))]
            with at_position(None), outermost_call():
                replayer = load_replayer(replayer_name, self._options)
                assert isinstance(replayer, PredictionReplayer)
                self._cache[key] = replayer.load(self._capsule_folder / tree, call)
                JobCapture.current().kind_of(
                    self._cache[key]
                )  # An instrumentor starts to watch a model here.
        return self._cache[key]


class CandidateModel:
    """The model that `compare` calls in place of the recorded one."""

    def __init__(self, options: ReplayOptions, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._by_flavor: dict[str | None, Any] = {}
        self.replaced_ids: set[int] = set()
        """The ids of the models that it has replaced in the current decision."""

    def _load(self, flavor: str | None) -> Any:
        if flavor not in self._by_flavor:
            for name in sorted(plugins("replayers")):
                with suppress(ImportError):
                    replayer = load_replayer(name, self._options)
                    if isinstance(replayer, PredictionReplayer) and replayer.is_copied_model(self._folder):
                        fields = replayer.loader_fields(self._folder, {"flavor": flavor})
                        self._by_flavor[flavor] = replayer.load(self._folder, fields)
        return self._by_flavor[flavor]

    def method_for(self, model: Any, method: str, kind: str) -> Callable[..., Any] | None:
        """Return the candidate's method, if it has one and takes as many features as the recorded model."""
        candidate = self._load("pyfunc" if kind == "pyfunc" else None)
        widths = {getattr(each, "n_features_in_", None) for each in (candidate, model)} - {None}
        if len(widths) > 1 or not hasattr(candidate, method):
            return None
        self.replaced_ids.add(id(model))
        return getattr(candidate, method)  # type: ignore[no-any-return]

    def why_not_compared(self) -> str | None:
        if len(self.replaced_ids) > 1:
            return "it calls several models that the other one could replace"
        return None if self.replaced_ids else "it calls no local model that the other one could replace"
