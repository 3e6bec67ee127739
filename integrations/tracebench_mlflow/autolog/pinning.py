"""What a job has loaded, pinned to the version and the bytes that it got at that moment."""

import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.write import artifacts
from tracebench.capture.calls import held
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import Component, Evidence, Signal, State
from tracebench.safe_text import one_line
from tracebench.store import blobs, locks
from tracebench.store.folder import FolderObjects
from tracebench.store.ingest import Ingest
from tracebench.store.opening import local_store
from tracebench_mlflow.evidence.models import read_model

_PROCESS = os.urandom(4).hex()


@dataclass(frozen=True, eq=False)
class Loaded:
    component: Component
    uris: tuple[str, ...]
    """As it was asked for, and by version."""
    part: Part
    run: str | None
    """The run that was active. What is loaded outside any run may serve every later one."""
    called: tuple[Part, ...] = ()
    """Models that it calls, and does not hold."""
    signals: frozenset[Signal] = frozenset()
    call: dict[str, object] = field(default_factory=dict)

    def evidence(self) -> list[tuple[Evidence, Part]]:
        return [(part.as_evidence(), part) for part in (*self.called, self.part)]

    def findings(self) -> Findings:
        found = Findings(signals=set(self.signals))
        found.need(self.component, self.part.as_evidence())
        if self.called:
            found.default(self.component, *map(Part.as_evidence, self.called))
        return found


def _pins() -> Path:
    return local_store().path(f"spool/loaded-{os.getpid()}-{_PROCESS}")


def _keep(component: Component, part: Part) -> Part:
    """No recording may refer to it yet, and `store gc` must leave it alone."""
    data = Context(components={component: (part,)}).canonical()
    FolderObjects(_pins()).put(f"contexts/{blobs.digest_of(data)}", data)
    return part


def release_pins() -> None:
    shutil.rmtree(_pins(), ignore_errors=True)


def _source(uris: tuple[str, ...]) -> str:
    return one_line(" = ".join(uris) + ", as it was loaded")


def unstored(
    component: Component, uris: tuple[str, ...], run: str | None, why: str = "could not be stored"
) -> Loaded:
    return Loaded(component, uris, Part(state=State.MISSING, source=f"{_source(uris)}, {why}"), run)


def pin_model(uris: tuple[str, ...], folder: Path, run: str | None, call: dict[str, object]) -> Loaded:
    store = local_store(create=True)
    with locks.writing(store):
        ingest = Ingest(store)
        files = {
            name: path
            for name, path in artifacts.list_files(folder).items()
            if name != "registered_model_meta"
        }
        part = _keep(
            Component.MODEL,
            Part(state=State.PRESERVED, source=_source(uris), tree=ingest.tree(ingest.files(files))),
        )
    found = read_model(FolderObjects(folder), uris[-1])
    called = tuple(
        Part(
            state=each.state,
            source=one_line(each.source),
            name=each.name,
            hosted=each.hosted,
            warning=each.warning,
        )
        for each in found.needs()[Component.MODEL]
        if each.state is not State.STORED
    )
    return Loaded(Component.MODEL, uris, part, run, called, frozenset(found.signals), call)


def pin_prompt(uris: tuple[str, ...], template: object, run: str | None) -> Loaded:
    store = local_store(create=True)
    text = template if isinstance(template, str) else json.dumps(template)
    with locks.writing(store):
        part = _keep(Component.PROMPT, held(Ingest(store), _source(uris), {"prompt.txt": text.encode()}))
    return Loaded(Component.PROMPT, uris, part, run, call={"template": template})
