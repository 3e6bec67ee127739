"""Find evidence in a run's params, config entries and tags."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tracebench.discovery import logged_values
from tracebench.evidence.findings import Findings, mark_deleted
from tracebench.evidence.names import Kind, Match, Names, short_name
from tracebench.evidence.record import Component, Evidence, Signal, State
from tracebench.text.safe_text import MASK, counted, is_secret_name, mask_secrets, shorten

_MODEL_KEY = re.compile(r"(?:model|llm|engine|deployment)(?:_name|_id)?$")
_AUXILIARY_MODEL = re.compile("embed|judge|eval|grader|teacher|label")


@dataclass(frozen=True)
class Field:
    """One param, config entry or tag of a run."""

    kind: Kind
    name: str
    value: str
    source: str
    state: State
    """`preserved` if the tracker keeps the field write-once, else `stored`."""
    is_truncated: bool = False
    deleted_run: str | None = None
    """The run that logged the field, as a report names it, if that run is deleted."""


Resolver = Callable[[Component, str, str, Mapping[str, str]], Findings | None]
"""Takes (component, value, source, other fields). Returns None unless the value names something in the tracker."""


def read_fields(
    fields: Iterable[Field],
    names: Names,
    resolve: Resolver,
    files: Mapping[str, Callable[[], Evidence]],
    found: Findings,
) -> None:
    """Add the fields' evidence to `found`.

    `files` has the run's files by base name, since a logged path often ends in one.
    """
    fields = list(fields)
    # Key by the whole name, so that `dataset.revision` is not taken for the model's revision.
    siblings = {
        field.name.lower().replace(".", "_"): field.value
        for field in fields
        if not logged_values.is_unset(field.value)
    }
    settings, seeds = [], []
    for field in fields:
        match = names.key(field.kind, field.name)
        if match is None:
            if field.kind == "params":
                settings.append(field)
                _read_hosted_name(field, found)
        elif match.component is Component.SEED:
            seeds.append((field, match))
        elif match.declared or not logged_values.is_unset(field.value):
            _read_component(field, match, siblings, resolve, files, found)
    _read_seeds(seeds, found)
    if any(name.startswith("adapter_model.") for name in files):
        unnamed = [Evidence(State.MISSING, "the run holds an adapter, and names no base model")]
        bases = found.hints.get(Component.MODEL) or found.defaults.get(Component.MODEL) or unnamed
        found.default(Component.MODEL, *bases)
    if settings:
        found.hint(Component.CONFIG, *_as_config(settings))


def _read_hosted_name(field: Field, found: Findings) -> None:
    """Find a hosted model under a project's own param name, such as `engine` or `openai_model`."""
    name = short_name(field.name)
    if _MODEL_KEY.search(name) and not _AUXILIARY_MODEL.search(f"{name} {field.value}"):
        named = logged_values.classify_model_name(field.value, f"'{shorten(field.value)}' in {field.source}")
        if named.hosted:
            found.hint(Component.MODEL, mark_deleted(named, field.deleted_run))
            found.signals.add(Signal.OPAQUE_MODEL)


def _truncated(field: Field) -> Evidence:
    return Evidence(State.LOST, f"{field.source} was cut at {len(field.value):,} characters")


def _read_component(
    field: Field,
    match: Match,
    siblings: Mapping[str, str],
    resolve: Resolver,
    files: Mapping[str, Callable[[], Evidence]],
    found: Findings,
) -> None:
    component, source = match.component, match.describe(field.source)
    if component is Component.INDEX:
        found.signals.add(Signal.RETRIEVAL)
    if field.is_truncated:
        found.need(component, _truncated(field))
        return
    if resolved := resolve(component, field.value.strip(), source, siblings):
        found.absorb(resolved, lambda part: mark_deleted(part, field.deleted_run))
        return
    evidence = logged_values.classify(component, field.value, source, field.state, short_name(field.name))
    if component is Component.MODEL and evidence.name:
        # Unless the name is a hub id, a bare `revision` may be the commit of the code.
        hub_revision = siblings.get("revision") if "/" in evidence.name else None
        revision = siblings.get("model_revision") or hub_revision
        evidence = logged_values.classify_model_name(evidence.name, evidence.source, revision)
    if evidence.hosted:
        found.signals.add(Signal.OPAQUE_MODEL)
    elif evidence.state is State.REFERENCE and component is not Component.RUNTIME:  # An image is not a file.
        base_name = posixpath.basename(field.value.replace("\\", "/").rstrip("/"))
        # A folder that shares a model's name may hold only its plots. Weights are found by their own names.
        if base_name in files and (component is not Component.MODEL or "." in base_name):
            evidence = files[base_name]()
    evidence = mark_deleted(evidence, field.deleted_run)
    if match.declared and not evidence.hosted:
        found.need(component, evidence)
    elif component is Component.MODEL and not evidence.hosted:
        found.hint(component, evidence)  # Beside a logged model, a bare name is its label or its base.
    elif component is Component.PROMPT and evidence.state is State.REFERENCE and "name" in field.name:
        found.hint(component, evidence)
    else:
        found.default(component, evidence)


def _read_seeds(seeds: list[tuple[Field, Match]], found: Findings) -> None:
    all_seeds, job_seeds = [], []
    for field, match in seeds:
        seed = logged_values.classify(Component.SEED, field.value, match.describe(field.source), field.state)
        seed = mark_deleted(seed, field.deleted_run)
        all_seeds.append(seed)
        is_for_job = match.declared or field.name.lower() in ("seed", "random_seed")
        if is_for_job and seed.state is not State.MISSING:
            job_seeds.append(seed)
    if seeds:  # A seed for the whole job also covers the estimators that leave their own unset.
        found.default(Component.SEED, *(job_seeds or all_seeds))


def _as_config(fields: list[Field]) -> list[Evidence]:
    """Treat the params that match no component as the run's config."""
    masked = {each.name: MASK if is_secret_name(each.name) else mask_secrets(each.value) for each in fields}
    source = f"{counted(len(fields), 'param')} (inferred): {shorten(', '.join(sorted(masked)), 60)}"
    state = State.PRESERVED if all(each.state is State.PRESERVED for each in fields) else State.STORED
    contents = logged_values.text_contents("params.json", json.dumps(masked, indent=1, sort_keys=True))
    deleted_run = next((each.deleted_run for each in fields if each.deleted_run), None)
    config = mark_deleted(Evidence(state, source, contents=contents), deleted_run)
    return [config, *(_truncated(each) for each in fields if each.is_truncated)]
