"""Collect evidence, and combine a run's evidence with that of one of its decisions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tracebench.evidence.record import Component, Evidence, Needs, Signal, State

_Tier = dict[Component, list[Evidence]]

HOSTED_RUNTIME = Evidence(
    State.MISSING,
    "a hosted model runs on its provider's machines",
    fix="none for a hosted model: gate on --level reconstructable",
    is_final=True,
)


@dataclass
class Findings:
    """The evidence found for each component, in three tiers of priority: needed, defaults and hints."""

    needed: _Tier = field(default_factory=dict)
    defaults: _Tier = field(default_factory=dict)
    hints: _Tier = field(default_factory=dict)
    signals: set[Signal] = field(default_factory=set)

    def need(self, component: Component, *evidence: Evidence) -> None:
        """Add evidence that every decision needs, whatever else is found."""
        self.needed.setdefault(component, []).extend(evidence)

    def default(self, component: Component, *evidence: Evidence) -> None:
        """Add evidence that is needed unless the decision has a default of its own."""
        self.defaults.setdefault(component, []).extend(evidence)

    def hint(self, component: Component, *evidence: Evidence) -> None:
        """Add evidence that is used only if the other two tiers have none."""
        self.hints.setdefault(component, []).extend(evidence)

    def absorb(self, other: "Findings", change: Callable[[Evidence], Evidence] = lambda same: same) -> None:
        """Add all of `other`, passing each part through `change`."""
        self.signals |= other.signals
        for own, theirs in zip(self._tiers(), other._tiers(), strict=True):
            for component, parts in theirs.items():
                own.setdefault(component, []).extend([change(part) for part in parts])

    def _tiers(self) -> tuple[_Tier, ...]:
        return self.needed, self.defaults, self.hints

    def name_target(self, target: str) -> None:
        """Record the name, such as an alias, that led to each part. A part that has a target keeps it."""
        for tier in self._tiers():
            for component, parts in tier.items():
                tier[component] = [each if each.target else replace(each, target=target) for each in parts]

    def needs(self, decision: "Findings | None" = None) -> Needs:
        """Pick the evidence that counts for each component, for the whole run or for one decision."""
        own = decision or Findings()
        needs = {}
        for component in Component:
            required = (
                self.needed.get(component, [])
                + own.needed.get(component, [])
                + (own.defaults.get(component) or self.defaults.get(component, []))
            )
            if parts := required or self.hints.get(component) or own.hints.get(component):
                needs[component] = tuple(dict.fromkeys(parts))
        return with_hosted_runtime(_with_libraries_checked(needs))


def _with_libraries_checked(needs: Needs) -> Needs:
    """Mark the runtime `missing` if its requirements leave out a model's library."""
    runtime = needs.get(Component.RUNTIME, ())
    if not runtime or any(part.packages is None for part in runtime):
        return needs
    for model in needs.get(Component.MODEL, ()):
        if model.libraries and not any(_lists_any(part, model.libraries) for part in runtime):
            why = f"{runtime[0].source}, but not {model.libraries[0]}, which the model needs"
            return {**needs, Component.RUNTIME: (Evidence(State.MISSING, why),)}
    return needs


def _lists_any(requirements: Evidence, libraries: tuple[str, ...]) -> bool:
    builds = ("", "-cpu", "-gpu", "-macos", "-intel", "-rocm", "-cu12", "-base")
    packages = requirements.packages or ()
    return any(name + build in packages or f"py-{name}" in packages for name in libraries for build in builds)


def is_hosted(needs: Needs) -> bool:
    return any(model.hosted for model in needs.get(Component.MODEL, ()))


def with_hosted_runtime(needs: Needs) -> Needs:
    return {**needs, Component.RUNTIME: (HOSTED_RUNTIME,)} if is_hosted(needs) else needs


def mark_deleted(evidence: Evidence, deleted_run: str | None) -> Evidence:
    """Mark evidence as open to garbage collection, if `deleted_run` names a deleted run that holds it."""
    if not deleted_run:
        return evidence
    return replace(evidence, collectable=True, source=f"{evidence.source}, in deleted {deleted_run}")


def mark_doubted(evidence: Evidence) -> Evidence:
    """Mark one of several versions of a prompt, where nothing shows which of them a decision used."""
    warning = "several versions of a prompt were loaded: load or format it inside the decision, to show which one it used"
    return replace(
        evidence, source=f"{evidence.source}; the decision may not have used this version", warning=warning
    )
