"""Finds plugins through the entry-point groups `tracebench.*`."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Protocol


def plugins(group: str) -> dict[str, EntryPoint]:
    """Return the group's entry points by name, without loading them."""
    return {point.name: point for point in entry_points(group=f"tracebench.{group}")}


class TensorLibrary(Protocol):
    """A plugin that serialises one library's tensors and random state. It is named after the library."""

    TAG: str
    """The tag that marks the library's tensors in a payload."""
    SEEDER: str
    """The name of the library's seeding function."""

    def to_node(
        self, library: Any, value: Any, buffer: Callable[[bytes], list[int]]
    ) -> dict[str, Any] | None: ...

    def from_node(self, library: Any, node: dict[str, Any], data: bytes) -> Any: ...

    def random_state(self, library: Any) -> bytes: ...

    def set_random_state(self, library: Any, state: bytes) -> None: ...


@cache
def tensor_libraries() -> dict[str, TensorLibrary]:
    return {name: point.load() for name, point in plugins("tensors").items()}
