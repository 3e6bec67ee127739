"""What a library or a tracker provides so that a job can be watched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tracebench.capsule.write.faults import Faults
from tracebench.capture.calls import CallWriter, Request
from tracebench.capture.pins import Pin, Pins
from tracebench.capture.traces import JobTraces
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import RunEvidence, Signal
from tracebench.process.patches import Patches
from tracebench.settings.config import Settings
from tracebench.trackers.runs import ActiveRun


class JobRun(ABC):
    """A tracker's run that this process logs to. Making one is cheap, and asks the tracker nothing."""

    tracker: str
    key: Hashable
    """Distinguishes this run from the process's other runs."""
    has_one_writer = False
    """Whether only the process that started the run can attach to it while it is open."""

    @abstractmethod
    def describe(self) -> ActiveRun: ...

    @abstractmethod
    def flush(self) -> None:
        """Make all that the job has logged readable."""

    @abstractmethod
    def evidence(self, names: Names, seen: Findings, pins: Sequence[Pin]) -> RunEvidence:
        """The run's evidence, on top of what was `seen` in the job. `pins` say what each URI gave when it was loaded."""

    def claim(self, traces: Iterable[str]) -> None:  # noqa: B027
        """Make sure that the tracker lists under this run whatever it has of these traces."""

    def rivals(self) -> Sequence[Hashable]:
        """The keys of all open runs, this one too, if a decision made now could belong to any of them."""
        return ()

    def enclosing_request(self) -> Request | None:
        """The traced request that the calling code is in the middle of. Erasing it erases the calls made within it."""
        return None

    def labels(self, pins: Sequence[Pin]) -> Mapping[str, str]:
        """Labels to set when the run ends."""
        return {}

    def why_unaudited(self) -> str | None:
        """Why an audit made inside this job would mislead, if it would."""
        return None

    def wait_for_uploads(self) -> None:  # noqa: B027
        """Return once all that was attached has reached the tracker, if its library uploads in the background."""

    def end(self) -> None:  # noqa: B027
        """End a run that `TrackerHooks.open_run` opened."""


class Restated(NamedTuple):
    """A call as it is recorded: plain values, with the rows first."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    answers: Callable[[Any], Any] = lambda result: result
    """Turns the call's result into one answer for each row."""


class ModelKind(ABC):
    """What the session must know of a kind of model to record its calls."""

    name: str
    signals = frozenset({Signal.TABULAR_MODEL})
    changes_itself = False
    """Whether a model may change in its own calls, and still be the same model."""
    may_draw = True
    """Whether a call may draw from the global random generators. Their states are then read before and after it."""
    needs_code = True
    """Whether its snapshot may need the user's own modules, which are then sealed with it."""

    @abstractmethod
    def snapshot(self, model: Any, folder: Path) -> None:
        """Write the model into an empty folder, in a format whose loading runs no code if it has one.

        If this raises, the model's calls are still recorded, with a gap in place of the model.
        """

    def state(self, model: Any) -> Hashable:
        """A cheap value that changes whenever the model does. By default a snapshot is taken at every call."""
        return object()

    def keeps_order(self, model: Any) -> bool:
        """Whether the model is sure to answer its rows in the order given. If not, its answers are checked for that."""
        return False

    def has_steps(self, model: Any) -> bool:
        """Whether the model is code that may call servers, databases or tools, whose answers are then recorded."""
        return False

    def restate(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Restated:
        """Unpack a call whose rows are in a container of the library's own. If this raises, the call is a gap."""
        return Restated(args, kwargs)


class Capturing(Protocol):
    """The part of the session that an instrumentor may use. `Session` documents each member."""

    faults: Faults
    pins: Pins
    seeds: dict[str, str]
    traces: JobTraces

    @property
    def pin(self) -> Callable[[Any, ModelKind], Pin]: ...

    @property
    def predict(
        self,
    ) -> Callable[[Any, str, Callable[..., Any], Sequence[Any], Mapping[str, Any], ModelKind], Any]:
        """Takes a model, the name of its method, the bound method, the arguments, and the model's kind."""

    @property
    def stream(
        self,
    ) -> Callable[[Any, str, Callable[..., Any], Sequence[Any], Mapping[str, Any], ModelKind], Any]:
        """As `predict`, for a method that gives an iterator, of a model that has steps."""

    @property
    def settings(self) -> Settings: ...

    @property
    def is_autologging(self) -> bool: ...

    def writer(self) -> CallWriter: ...

    def count_unseen(self, why: str) -> None: ...

    def copying(self) -> None: ...

    def is_undeciding(self) -> bool: ...

    def started(self, job: JobRun) -> None: ...

    def instrumentor(self, name: str) -> Any: ...

    def active_key(self) -> Hashable: ...

    def imported(self, tracker: str) -> None: ...

    def terminating(self) -> None: ...

    def finish(self, job: JobRun) -> None: ...


class Instrumentor(ABC):
    """Watches one library, and knows no tracker.

    Its entry point is in the group `tracebench.instrumentors`, under the name of the module whose import installs it.
    """

    versions: str | tuple[str, ...] = ()
    """The requirements that it supports, such as `scikit-learn>=1.4`. With another version it stays off, and leaves a gap."""
    expects_calls = False
    """Whether the job has a model that a forked worker might call."""
    undeciding: tuple[str, ...] = ()
    """Packages and modules, such as those of training and explaining, under which a model's call is no decision."""
    session: Capturing

    def __init__(self, name: str) -> None:
        self.name, self.patches = name, Patches()

    def install(self, session: Capturing) -> None:
        self.session = session
        self.patch()

    @abstractmethod
    def patch(self) -> None:
        """Wrap the library's functions, through `self.patches`."""

    def kind_of(self, value: object) -> ModelKind | None:
        """The kind of one of the library's models, so that it is sealed when an application holds it."""
        return None

    def uninstall(self) -> None:
        self.patches.undo()


class ModelInstrumentor(Instrumentor, ModelKind):
    """Watches a library whose models take rows and give an answer for each."""

    methods: tuple[str, ...] = ("predict",)
    """The methods that make decisions. A replay calls no other."""
    saved_files: bytes | None = None
    """A pattern for the first bytes of the files that `open_saved` reads."""

    _classes: tuple[type, ...] = ()

    def kind_of(self, value: object) -> ModelKind | None:
        return self if issubclass(type(value), self._classes) else None

    def watch_class(self, cls: type) -> None:
        """Record the calls of those `methods` that the class has."""
        self.expects_calls, self._classes = True, (*self._classes, cls)
        for name in self.methods:
            if any(name in vars(each) for each in cls.__mro__):
                self.patches.wrap(cls, name, self._predicting)

    def _predicting(
        self, run: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self.session.predict(model, run.__name__, run, args, kwargs, self)

    @abstractmethod
    def load(self, folder: Path, trust_code: bool) -> Any:
        """Build the model from its snapshot. If that would run code, raise NotReplayable unless `trust_code` is set."""

    def open_saved(self, file: Path, trust_code: bool) -> Any:
        """Build the model from a file as its user saved it, for `compare`. It needs trust as `load` does."""
        raise NotImplementedError

    def call(self, model: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make a recorded call again, and return its answers. This undoes `restate`."""
        return getattr(model, method)(*args, **kwargs)

    def settings(self) -> Mapping[str, object]:
        """The library's global settings that can change an answer, as JSON. `restored` gets them back in a replay."""
        return {}

    def restored(self, settings: Mapping[str, Any]) -> AbstractContextManager[object]:
        return nullcontext()


class TrackerHooks(Instrumentor):
    """Tells the session when a tracker's runs start and end. Its entry point is in the group `tracebench.hooks`."""

    @abstractmethod
    def active_run(self) -> JobRun | None:
        """The run that this thread logs to. It must not import the tracker's library."""

    def open_run(self, has_rival: bool) -> JobRun | None:
        """Open a run for decisions that are made outside any, if the job uses this tracker.

        `has_rival` says that the job has imported another tracker's library, so an import of this one proves nothing.
        """
        return None

    def calling(self, run: ActiveRun, pin: Pin) -> None:
        """A model with `uris` makes its first decision in a run."""

    def is_trackers_process(self) -> bool:
        """Whether this is a server or a helper of the tracker's, and not a job."""
        return False

    def exiting(self) -> None:
        """End the runs that the job left open."""
