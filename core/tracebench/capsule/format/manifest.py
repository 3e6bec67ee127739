"""The signed manifests and tombstones of a capsule, and the paths where they are stored."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    StringConstraints,
    model_serializer,
    model_validator,
)

from tracebench.capsule.crypto.envelope import Predicate, RunName
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import ALWAYS_NEEDED, Component, Evidence, Signal, State
from tracebench.store import merkle, versions
from tracebench.store.blobs import Digest, digest_of
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import one_line

CHUNK = 1024
ENVELOPE, LEDGER, PAYLOADS = "capsule.json", "ledger.log", "payloads.bin"
KEYS = "keys.bin"
"""The file of an encrypted segment's keys. Only an export has one."""
_RELEASED_GAP = "not captured: "
"""Before version 3, a gap was a missing part of the config, whose source began with these words."""
RecordingId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]


def run_folder(run: RunName) -> str:
    name = f"{run.tracker}-{run.id}"
    return f"runs/{name if name.replace('-', '').isalnum() and name.isascii() else digest_of(name.encode())}"


def segment_folder(recording: str, number: int) -> str:
    return f"capsules/{recording}/{number:06d}"


class Part(Document):
    """One of the things that make up a component, such as a base model or its adapter."""

    state: State
    source: str
    tree: Digest | None = None
    name: str | None = None
    hosted: bool = False
    warning: str | None = None
    has_packages: bool = False
    """For a runtime: its tree has the files of every package, and not only their names."""
    served: bool = False
    """The part describes the weights or the runtime of the user's model server, and not those of the job."""

    @classmethod
    def from_evidence(cls, evidence: Evidence) -> Self:
        """Build a part that copies the evidence's state and description, and holds no bytes."""
        name, source = evidence.name and one_line(evidence.name), one_line(evidence.source)
        return cls(
            state=evidence.state, source=source, name=name, hosted=evidence.hosted, warning=evidence.warning
        )

    def released_gap(self) -> CaptureGap | None:
        """Return the gap that this part stands for, if an older version stored it for that purpose."""
        if self.state is State.MISSING and self.source.startswith(_RELEASED_GAP):
            return CaptureGap(what=self.source.removeprefix(_RELEASED_GAP))
        return None

    def as_evidence(self) -> Evidence:
        return Evidence(
            self.state,
            self.source,
            name=self.name,
            hosted=self.hosted,
            warning=self.warning,
            has_packages=self.has_packages,
        )


class Context(Document):
    """The versions of the components, such as the model and the prompt, that were in force for a decision."""

    components: dict[Component, tuple[Part, ...]] = {}
    signals: tuple[Signal, ...] = ()
    replayer: str | None = None
    not_replayable: str | None = None
    gaps: tuple[CaptureGap, ...] = ()

    @model_serializer(mode="wrap")
    def _leave_out_empty_gaps(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A context is named by its digest, so a context that an older version wrote must keep its bytes."""
        fields: dict[str, Any] = serialize(self)
        if not self.gaps:
            fields.pop("gaps", None)
        return fields

    @model_validator(mode="after")
    def _check_states(self) -> Self:
        for component, part in self.parts():
            if part.state in (State.PRESERVED, State.STORED) and not part.tree:
                raise ValueError(f"{component} is {part.state}, but has no tree")
            if part.state is State.NOT_APPLICABLE and component in ALWAYS_NEEDED:
                raise ValueError(f"{component} cannot be declared absent")
        return self

    def parts(self) -> Iterator[tuple[Component, Part]]:
        return ((component, part) for component, parts in self.components.items() for part in parts)

    def all_gaps(self) -> tuple[CaptureGap, ...]:
        """Return the gaps, including those that an older version stored as parts."""
        released = (part.released_gap() for part in self.components.get(Component.CONFIG, ()))
        return *self.gaps, *filter(None, released)

    def trees(self) -> list[str]:
        return [part.tree for _, part in self.parts() if part.tree]

    def with_components(self, changed: Mapping[Component, tuple[Part, ...]], **fields: object) -> "Context":
        return Context.model_validate({**dict(self), "components": {**self.components, **changed}, **fields})


class IdRange(Document):
    """Consecutive decisions from one journal. Their ids are JOURNAL-N, with N counting up from `first`."""

    journal: str
    first: NonNegativeInt
    count: NonNegativeInt
    end: NonNegativeInt
    """The byte offset up to which the journal is sealed, so that the next seal repeats nothing."""


class Chunk(Document):
    """A group of up to 1,024 ledger records, so that one record can be found and proved without reading them all."""

    root: Digest
    ledger_end: NonNegativeInt
    payloads_end: NonNegativeInt


class Manifest(Predicate):
    """A segment's signed summary: its contexts, its counts and the Merkle root of its ledger."""

    format: versions.CAPSULE = Field(versions.newest(versions.CAPSULE), alias="schema")
    recording: RecordingId
    segment: PositiveInt
    previous: Digest | None
    final: bool
    sealed: Literal["live", "recovered", "after_the_fact"]
    decisions: NonNegativeInt
    dropped: NonNegativeInt
    """Decisions that were made, and are not in the ledger."""
    damaged: NonNegativeInt
    """How many of the dropped decisions were written, but found damaged during sealing."""
    uncounted: tuple[CaptureGap, ...] = ()
    """Calls that made decisions, and could be neither recorded nor counted."""
    root: Digest
    stretches: list[IdRange]
    chunks: list[Chunk]
    contexts: dict[Digest, Context]
    notes: list[str]
    key_holder: Digest | None = None
    """A public key, set if the entries are encrypted. Its private half is in the key store, so that whoever
    has the key store can sign an export."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.segment == 1) != (self.previous is None):
            raise ValueError("`previous` must be null in the first segment, and only there")
        if sum(each.count for each in self.stretches) != self.decisions:
            raise ValueError("the id ranges in `stretches` do not add up to `decisions`")
        has_every_chunk = len(self.chunks) == -(-self.decisions // CHUNK)
        if not has_every_chunk or merkle.root(self.chunk_roots()).hex() != self.root:
            raise ValueError("the chunks do not give the Merkle root")
        return self

    def folder(self) -> str:
        return segment_folder(self.recording, self.segment)

    def chunk_roots(self) -> list[bytes]:
        return [bytes.fromhex(chunk.root) for chunk in self.chunks]

    def sizes(self) -> tuple[int, int]:
        """Return the sizes of the ledger and the payload file, in bytes."""
        return (self.chunks[-1].ledger_end, self.chunks[-1].payloads_end) if self.chunks else (0, 0)

    def trees(self) -> list[str]:
        return list(dict.fromkeys(tree for context in self.contexts.values() for tree in context.trees()))

    def subjects(self) -> Mapping[str, str]:
        return {"decisions": self.root, **{f"tree/{tree}": tree for tree in self.trees()}}

    def position_of(self, decision: str) -> int | None:
        """Return a decision's position in the ledger, or None if this segment does not have its id."""
        journal, _, number = decision.partition("-")
        before = 0
        for each in self.stretches if number.isdecimal() and len(number) < 20 else ():
            if each.journal == journal and 0 <= int(number) - each.first < each.count:
                return before + int(number) - each.first
            before += each.count
        return None

    def ids(self, start: int, stop: int) -> Iterator[str]:
        for each in self.stretches:
            numbers = range(each.first, each.first + each.count)[max(start, 0) : max(stop, 0)]
            yield from (f"{each.journal}-{number}" for number in numbers)
            start, stop = start - each.count, stop - each.count


class Tombstone(Predicate):
    """The signed note that some entries were erased on purpose."""

    format: versions.TOMBSTONE = Field(versions.newest(versions.TOMBSTONE), alias="schema")
    erased: dict[Digest, list[NonNegativeInt]]
    """The ledger positions of the erased entries, by segment digest."""
    batches: list[str]

    def subjects(self) -> Mapping[str, str]:
        return {f"capsule/{digest}": digest for digest in self.erased}


class Claim(Document):
    """A run's label for one recording. It is unsigned, and only says which segments to look for, and where."""

    format: Literal["tracebench/claim/v1"] = Field("tracebench/claim/v1", alias="schema")
    segments: NonNegativeInt = 0
    head: Digest | None = None
    holder: str | None = None
    store: str | None = None
