"""The five published evidence policies.

The two that are named after vendors are controlled profiles. They say nothing about those vendors' products.
"""

from dataclasses import dataclass

from tracebench.evidence.record import ARTIFACTS, CONTROLS, PAYLOADS, Component, Evidence, Needs, State
from tracebench.scoring.drift import Scenario


@dataclass(frozen=True)
class Policy:
    """A choice of which components to preserve, and which only to refer to by name."""

    name: str
    preserved: tuple[Component, ...]
    referenced: tuple[Component, ...] = ()

    def needs(self, decided: int, scenario: Scenario) -> Needs:
        """Return the evidence kept for a decision, assuming that every first version began at time 0."""
        needs = {component: (Evidence(State.PRESERVED, self.name),) for component in self.preserved}
        for component in self.referenced:
            since = decided - decided % scenario.cadence(component)
            needs[component] = (Evidence(State.REFERENCE, self.name, since=since),)
        return needs


POLICIES = (
    Policy("input-output-only", PAYLOADS),
    Policy("mlflow-reference", (Component.SEED,), (Component.MODEL, Component.CONFIG)),
    Policy("wandb-reference", (Component.SEED,), (Component.MODEL, Component.PROMPT, Component.CONFIG)),
    Policy("full-artifact-dedup", (*ARTIFACTS, Component.SEED, *PAYLOADS)),
    Policy("capsule", (*ARTIFACTS, *CONTROLS, *PAYLOADS)),
)
