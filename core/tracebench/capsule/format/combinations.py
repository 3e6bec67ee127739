"""A combination is a model, its code and the way it is called. Proof and probes apply to whole combinations."""

from tracebench.capsule.format.manifest import Context
from tracebench.evidence.record import Component
from tracebench.store.blobs import digest_of
from tracebench.store.strict_json import canonical


def can_replay(context: Context) -> bool:
    return bool(context.replayer and not context.not_replayable)


def can_prove(context: Context) -> bool:
    """A decision with a gap may match by luck, so it proves nothing."""
    return can_replay(context) and not context.gaps


def combination(context: Context) -> str:
    """Return the digest that names a context's combination in a verdict."""
    parts = (context.components.get(each, ()) for each in (Component.MODEL, Component.CONFIG))
    trees = [part.tree for each in parts for part in each]
    return digest_of(canonical([context.replayer, can_prove(context), trees]))
