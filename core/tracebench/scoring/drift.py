"""Estimate how long a movable name, such as an alias, keeps pointing to the same version."""

from itertools import pairwise
from statistics import median_low
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tracebench.evidence.record import Component, Evidence
from tracebench.store.instants import DAY

VERSIONS_TO_MEASURE = 3

_Cadence = Annotated[float, Field(gt=0, le=1e6)]


class Scenario(BaseModel):
    """The assumed days between versions of each component, used when the tracker has no history to measure."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    model_days: _Cadence = 90
    prompt_days: _Cadence = 7
    config_days: _Cadence = 30
    index_days: _Cadence = 1
    runtime_days: _Cadence = 30
    retention_days: Annotated[float, Field(ge=0, le=1e6)] = 0

    def cadence(self, component: Component) -> int:
        days = {
            Component.MODEL: self.model_days,
            Component.PROMPT: self.prompt_days,
            Component.CONFIG: self.config_days,
            Component.INDEX: self.index_days,
            Component.RUNTIME: self.runtime_days,
        }
        return round(days.get(component, 0) * DAY)


class Lifetime(NamedTuple):
    """How long a version stays available, and the basis of that estimate."""

    span: int
    """The microseconds from a version becoming current to it no longer being available."""
    basis: str


def lifetime(component: Component, reference: Evidence, scenario: Scenario) -> Lifetime:
    dates = sorted(reference.history)
    if len(dates) >= VERSIONS_TO_MEASURE:
        cadence = median_low(later - earlier for earlier, later in pairwise(dates))
        basis = f"measured drift: a new version every {cadence / DAY:.4g} days, over {len(dates)} versions"
    else:
        cadence = scenario.cadence(component)
        basis = f"scenario: it changes every {cadence / DAY:.4g} days"
    return Lifetime(cadence + round(scenario.retention_days * DAY), basis)
