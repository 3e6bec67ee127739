"""Record what an audit read from a server, so that a fleet's next pass can ask whether it has changed."""

import json
from enum import StrEnum, auto

from tracebench.store import dependencies
from tracebench.store.blobs import digest_of


class Fact(StrEnum):
    """A kind of answer from the server. `ProjectScope.fact` asks for each again."""

    FILES = auto()
    LINEAGE = auto()
    ARTIFACT = auto()
    VERSIONS = auto()
    ORGANIZATION = auto()
    FILE_BYTES = auto()
    MANIFEST_BYTES = auto()
    ENTRY_BYTES = auto()

    def of(self, *subject: str) -> str:
        return json.dumps([self.value, *subject])


def stamp_of(answer: object) -> str:
    return digest_of(ascii(answer).encode())[:32]


def saw(name: str, answer: object) -> None:
    dependencies.saw_fact(name, stamp_of(answer))
