"""Adds the evidence from a decision's steps to its context: remote models, the prompt and the retrieval index."""

from collections.abc import Hashable

from tracebench.capsule.format.manifest import Part
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture import weights
from tracebench.capture.call_writer import Parts
from tracebench.discovery import logged_values
from tracebench.evidence.record import Component, State
from tracebench.steps.recording_tape import RecordingTape
from tracebench.store.ingest import Ingest

_NONE_READ = Part(state=State.NOT_APPLICABLE, source="all that it read is sealed, or is in its steps")
_NO_INDEX = "the index itself was not kept, so nothing else can be looked up in it"
_MAX_NAMED = 5


def cache_key(tape: RecordingTape) -> Hashable:
    """Return a value that is equal for tapes that add the same parts."""
    return *tape.remote_models, tape.has_retrieval, *tape.lacking


def with_steps(parts: Parts, tape: RecordingTape, writer: RunWriter, ingest: Ingest) -> Parts:
    """Return the parts with those that the steps add. The last part of the config must hold files."""
    tree = parts[Component.CONFIG][-1].tree
    hosted = [
        Part.from_evidence(
            logged_values.classify_model_name(
                name, f"{name}, a hosted model; its answers are in the steps", hosted=True
            )
        )
        for name, server in tape.remote_models
        if not server
    ][:_MAX_NAMED]
    served = [(name, server) for name, server in tape.remote_models if server]
    own_weights = [weights.weights_part(server, name, writer, ingest) for name, server in served]
    runtimes = tuple(dict.fromkeys(weights.runtime_part(server, ingest) for _, server in served))
    lacking = {
        component: (Part(state=State.MISSING, source=why), *parts.get(component, ()))
        for component, why in tape.lacking.items()
    }
    prompt = Part(
        state=State.PRESERVED, source="in the sealed code, and as it was sent in the steps", tree=tree
    )
    passages = Part(
        state=State.PRESERVED,
        source="the passages that were retrieved stand for the index",
        tree=tree,
        warning=_NO_INDEX,
    )
    index = (*parts.get(Component.INDEX, ()), *([passages] if tape.has_retrieval else []))
    return {
        **parts,
        Component.MODEL: (*hosted, *own_weights, *parts[Component.MODEL]),
        **({Component.RUNTIME: runtimes} if served else {}),
        **lacking,
        Component.PROMPT: parts.get(Component.PROMPT) or (prompt if tape.remote_models else _NONE_READ,),
        Component.INDEX: index or (_NONE_READ,),
    }
