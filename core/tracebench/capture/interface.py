"""The base classes for code that watches a model library or a tracker inside a job."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.evidence.record import Signal
from tracebench.process.patches import Patches
from tracebench.trackers.runs import ActiveRun


class PlainCall(NamedTuple):
    """A model call's arguments as they are recorded: plain values, with the rows first."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    answers: Callable[[Any], Any] = lambda result: result
    """Turns the call's result into one answer for each row."""


class ModelKind(ABC):
    """Describes one kind of model: how to store it, and how to read its calls."""

    name: str
    signals = frozenset({Signal.TABULAR_MODEL})
    changes_itself = False
    """Whether a model may change during its own calls, as by filling a cache, and still be the same model."""
    may_draw = True
    """Whether a call may draw from the global random generators. Their states are then read before and after it."""
    needs_code = True
    """Whether its snapshot may need the user's own modules, which are then stored with it."""

    @abstractmethod
    def snapshot(self, model: Any, folder: Path) -> None:
        """Write the model into an empty folder. Prefer a format whose loading runs no code.

        If this raises, the model's calls are still recorded, with a gap in place of the model.
        """

    def state(self, model: Any) -> Hashable:
        """Return a cheap value that changes whenever the model does. By default every call takes a new snapshot."""
        return object()

    def is_sufficient(self, model: Any, words: Collection[object]) -> bool:
        """Return whether the snapshot can stand in for the model in code that has these names. If not, start-up builds it."""
        return True

    def keeps_order(self, model: Any) -> bool:
        """Return whether the model is sure to answer its rows in the order given. If not, that is checked."""
        return False

    def has_steps(self, model: Any) -> bool:
        """Return whether the model is code that may call servers, databases or tools. Those calls are then recorded."""
        return False

    def to_plain_call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PlainCall:
        """Unpack a call whose rows are in a container of the library's own.

        If this raises `BadInput`, the call's decisions are uncounted, and the message is sealed as the cause.
        """
        return PlainCall(args, kwargs)


class Instrumentor(ABC):
    """Watches one library, and knows no tracker.

    Register it in the entry-point group `tracebench.instrumentors`, under the name of the module whose import installs it.
    """

    versions: str | tuple[str, ...] = ()
    """The supported versions, such as `scikit-learn>=1.4`. With another version it stays off, and runs show a gap."""
    expects_calls = False
    """Whether the job has a model that a forked worker might call."""
    non_deciding_callers: tuple[str, ...] = ()
    """Packages and modules that call models to train or explain them. Their calls are not decisions."""

    def __init__(self, name: str) -> None:
        self.name, self.patches = name, Patches()

    @abstractmethod
    def patch(self) -> None:
        """Wrap the library's functions, through `self.patches`."""

    def kind_of(self, value: object) -> ModelKind | None:
        """Return the value's kind if it is one of the library's models, so that an application's models are stored."""
        return None

    def settings(self) -> Mapping[str, object]:
        """Return the library's global settings that can change an answer, as JSON."""
        return {}


class TrackerHooks(Instrumentor):
    """Reports when a tracker's runs start and end. Register it in the entry-point group `tracebench.hooks`."""

    @abstractmethod
    def active_run(self) -> ActiveRun | None:
        """Return the run that this thread logs to. This must not import the tracker's library."""

    def open_run(self, has_rival: bool) -> ActiveRun | None:
        """Open a run for the decisions that are made outside any run, if the job uses this tracker.

        `has_rival` says that the job has imported another tracker too, so an import of this one proves nothing.
        """
        return None

    def on_model_use(self, run: ActiveRun, uris: Sequence[str]) -> None:
        """Called when a model that was loaded from these URIs makes its first decision in a run."""

    def is_trackers_process(self) -> bool:
        """Return whether this process is the tracker's own server or helper, and not a job."""
        return False

    def on_exit(self) -> None:
        """End the runs that the job left open."""
