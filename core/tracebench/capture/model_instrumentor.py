"""The base class for a library whose models take rows, and give an answer for each."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from tracebench.capture.interface import Instrumentor, ModelKind
from tracebench.capture.job import JobCapture
from tracebench.capture.models import ModelCall
from tracebench.capture.uncounted import AS_A_DECISION
from tracebench.process.patches import Wrapper


class ModelInstrumentor(Instrumentor, ModelKind):
    """Records a library's predictions, and loads its models for a replay. Implement `patch`, `snapshot` and `load`."""

    methods: tuple[str, ...] = ("predict",)
    """The methods that make decisions. A replay calls no other."""
    saved_files: bytes | None = None
    """A regular expression for the first bytes of the files that `open_saved` reads."""
    _classes: tuple[type, ...] = ()

    @property
    def capture(self) -> JobCapture:
        return JobCapture.current()

    def kind_of(self, value: object) -> ModelKind | None:
        return self if issubclass(type(value), self._classes) else None

    def watch_class(self, cls: type) -> None:
        """Record the calls of those `methods` that the class has."""
        self.expects_calls, self._classes = True, (*self._classes, cls)
        for name in self.methods:
            if any(name in vars(base) for base in cls.__mro__):
                self.patches.wrap(cls, name, self.on_predict)

    def on_predict(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        """The wrapper of each of the `methods`."""
        return ModelCall(self, model, run.__name__, run, args, kwargs).watch()

    def uncounted(self, why: str, fix: str = AS_A_DECISION) -> Wrapper:
        """Return a wrapper for a method that makes decisions which cannot be recorded. Its calls show as a gap."""

        def report(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            if not self.capture.is_training_or_explaining():
                self.capture.report_uncounted(why, fix)
            return run(*args, **kwargs)

        return report

    @abstractmethod
    def load(self, folder: Path, trust_code: bool) -> Any:
        """Build the model from its snapshot. If that would run code, raise NotReplayable unless `trust_code` is set."""

    def open_saved(self, file: Path, trust_code: bool) -> Any:
        """For `compare`, build the model from a file that a user saved. It needs trust as `load` does."""
        raise NotImplementedError

    def call(self, model: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make a recorded call again, and return its answers. This undoes `to_plain_call`."""
        return getattr(model, method)(*args, **kwargs)

    def use_settings(self, settings: Mapping[str, Any]) -> AbstractContextManager[object]:
        """In a replay, put the recorded result of `settings()` into force."""
        return nullcontext()
