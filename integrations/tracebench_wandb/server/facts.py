"""Record a digest of each server reply that an audit read. A fleet's next pass reuses the audit if none changed."""

import json
from enum import StrEnum, auto

from tracebench.store import dependencies
from tracebench.store.blobs import digest_of


class Fact(StrEnum):
    """A kind of request to the server. `ProjectScope.fact` knows how to repeat each."""

    FILES = auto()
    LINEAGE = auto()
    ARTIFACT = auto()
    VERSIONS = auto()
    ORGANIZATION = auto()
    FILE_BYTES = auto()
    MANIFEST_BYTES = auto()
    ENTRY_BYTES = auto()

    def of(self, *subject: str) -> str:
        """Name one request of this kind by its arguments."""
        return json.dumps([self.value, *subject])


def stamp_of(answer: object) -> str:
    return digest_of(ascii(answer).encode())[:32]


def record(name: str, answer: object) -> None:
    dependencies.saw_fact(name, stamp_of(answer))
