"""The local models of a decision that is replayed: they are loaded from the capsule, and run again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tracebench.capture.calls import outermost_call
from tracebench.capture.interface import ModelKind
from tracebench.capture.models import model_ask
from tracebench.capture.session import Session, current_session
from tracebench.process.plugins import plugins
from tracebench.replay.interface import ReplayOptions, load_replayer
from tracebench.replay.predictions import PredictionReplayer
from tracebench.steps.replaying_tape import ReplayingTape
from tracebench.steps.tape import open_position, position

_MODELS_KEPT = 16


class Rerunning:
    """Takes the place of the session's `predict`. `other` is the folder of a model that is compared with the recorded one."""

    def __init__(self, options: ReplayOptions, trees: Path, other: Path | None) -> None:
        self._options, self._trees, self.other = options, trees, other
        self._session: Session = current_session()
        self._session.predict, self._session.pin = self._predict, lambda *_: None  # type: ignore[assignment]
        self._session.watch_models()
        self._loaded: dict[str, Any] = {}
        self._others: dict[str, Any] = {}
        self._replaced: set[int] = set()

    def _replayer(self, name: str) -> PredictionReplayer:
        found = load_replayer(name, self._options)
        assert isinstance(found, PredictionReplayer)
        return found

    def load(self, tree: str, replayer: str, call: dict[str, Any]) -> Any:
        if (key := f"{tree} {call}") not in self._loaded:
            if len(self._loaded) >= _MODELS_KEPT:
                del self._loaded[next(iter(self._loaded))]
            token = position.set(None)
            try:
                with outermost_call():
                    self._loaded[key] = model = self._replayer(replayer).load(self._trees / tree, call)
                for each in self._session.watchers():  # As when it was recorded, this has its calls watched.
                    each.kind_of(model)
            finally:
                position.reset(token)
        return self._loaded[key]

    def _other_for(self, library: ModelKind) -> Any:
        """The other model, loaded as this kind of model is called."""
        assert self.other
        flavor = "pyfunc" if library.name == "pyfunc" else None
        if (key := str(flavor)) not in self._others:
            for name in sorted(plugins("replayers")):
                with suppress(ImportError):
                    runner = load_replayer(name, self._options)
                    if isinstance(runner, PredictionReplayer) and runner.is_copied_model(self.other):
                        self._others[key] = runner.load(
                            self.other, runner.loader_fields(self.other, {"flavor": flavor})
                        )
        return self._others[key]

    def begin(self) -> None:
        self._replaced.clear()

    def why_not_compared(self) -> str | None:
        if self.other is None or len(self._replaced) == 1:
            return None
        if self._replaced:
            return "it calls several models that the other one could replace"
        return "it calls no local model that the other one could replace"

    def _predict(
        self,
        model: Any,
        method: str,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        library: ModelKind,
    ) -> Any:
        with outermost_call() as is_outermost:
            here = open_position()
            tape = here.tape if here and is_outermost and not self._session.is_undeciding() else None
            if not isinstance(tape, ReplayingTape):
                return run(*args, **kwargs)
            if self.other and _fits(other := self._other_for(library), model, method):
                self._replaced.add(id(model))
                run = getattr(other, method)
            return tape.model(
                partial(model_ask, model, method, args, kwargs, library), partial(run, *args, **kwargs)
            )


def _fits(other: Any, model: Any, method: str) -> bool:
    """Whether another model can answer this call: it has the method, and takes as many features if both say."""
    widths = {getattr(each, "n_features_in_", None) for each in (other, model)} - {None}
    return hasattr(other, method) and len(widths) < 2
