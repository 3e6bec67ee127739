"""Evidence in a run's named values: its params, config entries and tags."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tracebench.discovery import logged_values
from tracebench.evidence.findings import Findings, collectable
from tracebench.evidence.names import Kind, Match, Names, short_name
from tracebench.evidence.record import Component, Evidence, Signal, State
from tracebench.text.safe_text import MASK, counted, is_secret_name, mask_secrets, shorten

_MODEL_WORD = re.compile(r"(?:model|llm|engine|deployment)(?:_name|_id)?$")
_SIDE_MODEL = re.compile("embed|judge|eval|grader|teacher|label")


@dataclass(frozen=True)
class Field:
    """One param, config entry or tag of a run."""

    kind: Kind
    name: str
    value: str
    source: str
    held: State
    """How safely the tracker keeps it: `preserved` if it is write-once, else `stored`."""
    cut: bool = False
    """The tracker kept only the start of it."""
    deleted_holder: str | None = None


Resolver = Callable[[Component, str, str, Mapping[str, str]], Findings | None]
"""Looks up (component, value, source, sibling values) in the tracker; None if it is not the tracker's."""


def read_fields(
    fields: Iterable[Field],
    names: Names,
    resolve: Resolver,
    files: Mapping[str, Callable[[], Evidence]],
    found: Findings,
) -> None:
    """Add the fields' evidence to `found`.

    `files` has the run's files by base name, as a logged path often names one.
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
            _read_named(field, match, siblings, resolve, files, found)
    _read_seeds(seeds, found)
    if any(name.startswith("adapter_model.") for name in files):
        unnamed = [Evidence(State.MISSING, "the run holds an adapter, and names no base model")]
        bases = found.hints.get(Component.MODEL) or found.defaults.get(Component.MODEL) or unnamed
        found.default(Component.MODEL, *bases)
    if settings:
        found.hint(Component.CONFIG, *_settings(settings))


def _read_hosted_name(field: Field, found: Findings) -> None:
    """Projects have their own words for the model, such as `engine` or `openai_model`."""
    if _MODEL_WORD.search(name := short_name(field.name)) and not _SIDE_MODEL.search(f"{name} {field.value}"):
        named = logged_values.classify_model_name(field.value, f"'{shorten(field.value)}' in {field.source}")
        if named.hosted:
            found.hint(Component.MODEL, _in_place(field, named))
            found.signals.add(Signal.OPAQUE_MODEL)


def _in_place(field: Field, evidence: Evidence) -> Evidence:
    return collectable(evidence, field.deleted_holder) if field.deleted_holder else evidence


def _cut(field: Field) -> Evidence:
    return Evidence(State.LOST, f"{field.source} was cut at {len(field.value):,} characters")


def _read_named(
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
    if field.cut:
        found.need(component, _cut(field))
        return
    if resolved := resolve(component, field.value.strip(), source, siblings):
        found.absorb(resolved, lambda part: _in_place(field, part))
        return
    evidence = logged_values.classify(component, field.value, source, field.held, short_name(field.name))
    if component is Component.MODEL and evidence.name:
        # A bare `revision` beside a name that is not the hub's may be the commit of the code.
        revision = siblings.get("model_revision") or (
            siblings.get("revision") if "/" in evidence.name else None
        )
        evidence = logged_values.classify_model_name(evidence.name, evidence.source, revision)
    if evidence.hosted:
        found.signals.add(Signal.OPAQUE_MODEL)
    elif evidence.state is State.REFERENCE and component is not Component.RUNTIME:  # An image is not a file.
        base_name = posixpath.basename(field.value.replace("\\", "/").rstrip("/"))
        # A folder that shares a model's name may hold only its plots. Weights are found by their own names.
        if base_name in files and (component is not Component.MODEL or "." in base_name):
            evidence = files[base_name]()
    evidence = _in_place(field, evidence)
    if match.declared and not evidence.hosted:
        found.need(component, evidence)
    elif component is Component.MODEL and not evidence.hosted:
        found.hint(component, evidence)  # Beside a logged model, a bare name is its label or its base.
    elif component is Component.PROMPT and evidence.state is State.REFERENCE and "name" in field.name:
        found.hint(component, evidence)
    else:
        found.default(component, evidence)


def _read_seeds(seeds: list[tuple[Field, Match]], found: Findings) -> None:
    judged = {
        field: _in_place(
            field,
            logged_values.classify(Component.SEED, field.value, match.describe(field.source), field.held),
        )
        for field, match in seeds
    }
    # A seed for the whole job also covers the estimators that leave their own unset.
    for_the_job = [
        judged[field]
        for field, match in seeds
        if (match.declared or field.name.lower() in ("seed", "random_seed"))
        and judged[field].state is not State.MISSING
    ]
    if chosen := for_the_job or list(judged.values()):
        found.default(Component.SEED, *chosen)


def _settings(fields: list[Field]) -> list[Evidence]:
    shown = {
        field.name: MASK if is_secret_name(field.name) else mask_secrets(field.value) for field in fields
    }
    source = f"{counted(len(fields), 'param')} (inferred): {shorten(', '.join(sorted(shown)), 60)}"
    held = State.PRESERVED if all(field.held is State.PRESERVED for field in fields) else State.STORED
    contents = logged_values.text_contents("params.json", json.dumps(shown, indent=1, sort_keys=True))
    whole = Evidence(held, source, contents=contents)
    holder = next((field for field in fields if field.deleted_holder), fields[0])
    return [_in_place(holder, whole), *(_cut(field) for field in fields if field.cut)]
