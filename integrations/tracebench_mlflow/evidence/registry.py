"""Resolve the `models:/`, `prompts:/` and `runs:/` URIs in a run, and check that their targets still exist."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from tracebench.discovery.logged_files import environment_file, stored_files
from tracebench.discovery.logged_values import text_contents
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings, mark_deleted, mark_doubted
from tracebench.evidence.record import Component, Evidence, State
from tracebench.store import instants
from tracebench_mlflow.backends.interface import PROMPT_FLAG, PROMPT_TEXT, Backend, Registered, Run, Version
from tracebench_mlflow.evidence.models import read_model, single_part
from tracebench_mlflow.locators import LOGGED_MODEL_ID, RegistryUri, parse_registry_uri

# A server dates versions by its own clock, and a job dates its run by another.
_SERVER_CLOCK_SKEW = 1_000_000


def select_version(registered: Registered, uri: RegistryUri) -> Version | None:
    selector = (uri.selector or "latest").lower()
    if uri.alias and uri.alias.lower() != "latest":
        alias = uri.alias
        if registered.in_catalog and alias not in registered.aliases:
            alias = alias.lower()
        return registered.versions.get(registered.aliases.get(alias, -1))
    if selector.isdecimal():
        return registered.versions.get(int(selector))
    eligible = [each for each in registered.versions.values() if selector in ("latest", each.stage.lower())]
    return max(eligible, key=lambda each: each.number, default=None)


class UriResolver:
    """A resolver of the URIs that one run names. Each is looked up once, however many decisions name it."""

    def __init__(self, backend: Backend, run: Run, pins: Mapping[str, Findings]) -> None:
        self._pins = pins
        self._backend = backend
        self._run = run
        self.skew = _SERVER_CLOCK_SKEW if backend.address.startswith(("http", "databricks")) else 0
        self._last_use = (run.ended or instants.now()) + self.skew
        self._registered = cache(backend.registered)
        self._resolved: dict[tuple[Component, str, str], Findings] = {}

    def resolve(
        self, component: Component, value: str, source: str, siblings: Mapping[str, str]
    ) -> Findings | None:
        if LOGGED_MODEL_ID.fullmatch(value):
            value = f"models:/{value}"
        elif not value.startswith(("models:/", "prompts:/", "runs:/")):
            if (combined := self._uri_from_params(component, value, siblings)) is None:
                return None
            value = combined
        return self.uri(component, value, source)

    def _uri_from_params(self, component: Component, name: str, siblings: Mapping[str, str]) -> str | None:
        """Combine `model_name=credit` and `model_version=3` into models:/credit/3, if that is registered."""
        if component not in (Component.MODEL, Component.PROMPT):
            return None
        for suffix, separator in (("version", "/"), ("alias", "@"), ("stage", "/")):
            if selector := siblings.get(f"{component}_{suffix}"):
                try:
                    is_registered = self._registered(name) is not None
                except TraceBenchError:
                    is_registered = True  # The lookup then fails again, and is reported as unknown.
                return f"{component}s:/{name}{separator}{selector}" if is_registered else None
        return None

    def uri(self, component: Component, uri: str, source: str) -> Findings:
        if uri in self._pins and component in self._pins[uri].needed:
            return self._pins[uri]
        key = (component, uri, source)
        if key not in self._resolved:
            source = f"{uri} in {source}"
            self._resolved[key] = single_part(State.LOST, f"{source} points to itself", component)
            try:
                self._resolved[key] = self._follow(component, uri, source)
            except TraceBenchError as error:
                self._resolved[key] = single_part(State.UNKNOWN, f"{source}: {error}", component)
            self._resolved[key].name_target(uri)
        return self._resolved[key]

    def linked_prompts(self, tags: Mapping[str, str], holder: str) -> list[Evidence]:
        source = f"the linked prompts of {holder}"
        try:
            links = json.loads(tags.get("mlflow.linkedPrompts", "[]"))
            uris = {f"prompts:/{link['name']}/{link['version']}": link.get("is_doubted") for link in links}
        except (ValueError, TypeError, KeyError):
            return [Evidence(State.LOST, f"{source} are cut short or malformed")]
        return [
            mark_doubted(part) if is_doubted else part
            for uri, is_doubted in uris.items()
            for part in self.uri(Component.PROMPT, uri, source).needed[Component.PROMPT]
        ]

    def _follow(self, component: Component, uri: str, source: str, hops: int = 0) -> Findings:
        if uri.startswith("runs:/"):
            run_id, _, path = uri.removeprefix("runs:/").strip("/").partition("/")
            return self._read_run_artifact(component, run_id, path, source)
        if not uri.startswith(("models:/", "prompts:/")):
            return self._model_at(uri, source)
        parsed = parse_registry_uri(uri)
        if parsed is None or hops > 10:
            return single_part(State.MISSING, f"{source} is not a registry URI that resolves", component)
        if LOGGED_MODEL_ID.fullmatch(parsed.name):
            found = self.logged_model(parsed.name, source)
            if component not in found.needed:
                return single_part(State.MISSING, f"{source} is a model, not a {component}", component)
            return found
        registered = self._registered(parsed.name)
        is_stage = not (parsed.selector or "0").isdecimal() and (parsed.selector or "").lower() != "latest"
        if registered and registered.in_catalog and is_stage:
            return single_part(
                State.MISSING, f"{source} names a stage, and Unity Catalog has none", component
            )
        version = select_version(registered, parsed) if registered else None
        if registered is None or version is None:
            return single_part(State.LOST, f"{source}: deleted from the registry", component)
        target = self._read_version(component, parsed.name, version, source, hops)
        if not (parsed.selector or "").isdecimal():
            return self._reference(component, parsed, registered, version, target, source)
        if hops == 0 and version.created > self._last_use and version.run_id != self._run.id:
            why = f"{source}: today's version {version.number} is newer than the run"
            return single_part(State.LOST, why, component)
        return target

    def _model_at(self, uri: str, source: str) -> Findings:
        return self._backend.cached((uri, source), lambda: read_model(self._backend.files(uri), source))

    def logged_model(self, model_id: str, source: str) -> Findings:
        try:
            model = self._backend.logged_model(model_id)
            if model is None or model.failed:
                return single_part(
                    State.LOST, f"{source}: {'logging it failed' if model else 'it is deleted'}"
                )
            found = self._model_at(model.location, source)
        except TraceBenchError as error:
            return single_part(State.UNKNOWN, f"{source}: {error}")
        if prompts := self.linked_prompts(model.tags, f"model {model.name}"):
            found.hint(Component.PROMPT, *prompts)
        return found

    def _read_version(
        self, component: Component, name: str, version: Version, source: str, hops: int
    ) -> Findings:
        if version.tags.get(PROMPT_FLAG) != "true" and component is Component.MODEL:
            if version.copy:
                return self._model_at(version.copy, source)
            found = self._follow(component, version.source, source, hops + 1)
            # MLflow 2 registers a folder inside a run, which goes when that run is collected.
            is_in_run = version.run_id and f"/{version.run_id}/artifacts" in version.source
            return _mark_if_deleted(self._backend.run(version.run_id or ""), found) if is_in_run else found
        if component is not Component.PROMPT or PROMPT_TEXT not in version.tags:
            return single_part(State.LOST, f"{source}: that version holds no {component}", component)
        contents = text_contents(f"{name}-v{version.number}.txt", version.tags[PROMPT_TEXT])
        return Findings(needed={component: [Evidence(State.STORED, source, contents=contents)]})

    def _reference(
        self,
        component: Component,
        uri: RegistryUri,
        registered: Registered,
        today: Version,
        target: Findings,
        source: str,
    ) -> Findings:
        """Describe an alias, a stage or `latest`. It points to the version `today`, which `target` describes."""
        proved = self._proved_version(uri, registered)
        if proved and proved != today:
            target = self._read_version(component, uri.name, proved, source, hops=0)
        moved = not proved and today.created > self._last_use
        where = f"then version {proved.number}" if proved else f"today version {today.number}"
        as_reference = partial(
            replace,
            state=State.REFERENCE,
            source=f"{source} ({where}{', made after the run' if moved else ''})",
            fix=_pinning_fix(component, uri),
            history=tuple(sorted(each.created for each in registered.versions.values())),
            proved=proved is not None,
            moved=moved,
        )
        found = Findings(signals=target.signals)
        found.absorb(target, lambda part: as_reference(part) if part.state is State.STORED else part)
        # Unless the run is proved to have used it, today's target shows only the kind of model.
        if not proved:
            found.hints.clear()
            found.defaults.pop(Component.RUNTIME, None)
        elif runtime := target.defaults.get(Component.RUNTIME):
            found.defaults[Component.RUNTIME] = runtime
        return found

    def _proved_version(self, uri: RegistryUri, registered: Registered) -> Version | None:
        """Return the version that the run used, if the versions' dates leave only one choice.

        Aliases keep no history, so there is no other proof.
        """
        earlier = [each for each in registered.versions.values() if each.created < self._run.started]
        if not earlier:
            return None
        last = max(earlier, key=lambda each: each.number)
        following = registered.versions.get(last.number + 1)
        had_no_successor = (
            following.created > self._last_use if following else registered.updated < self._run.started
        )
        is_latest = (uri.alias or uri.selector or "latest").lower() == "latest"
        return last if had_no_successor and (last.number == 1 or is_latest) else None

    def _read_run_artifact(self, component: Component, run_id: str, path: str, source: str) -> Findings:
        run = self._backend.run(run_id)
        if run is None:
            return single_part(State.LOST, f"{source}: that run is gone", component)
        if component is Component.MODEL:
            for model_id in reversed(run.model_outputs):  # MLflow 3 reads runs:/ID/NAME as a logged model.
                if (model := self._backend.logged_model(model_id)) and model.name == path:
                    return self.logged_model(model_id, source)
        files = self._backend.files(run.artifact_uri)
        size = files.size(path) if path else None
        found = Findings()
        if component is Component.RUNTIME and size is not None:
            found.need(component, environment_file(files, path, source))
        elif component is Component.MODEL and size is None:
            found = read_model(files.below(path), source)
        elif sizes := (dict(files.walk(path)) if size is None else {path: size}):
            found.need(component, stored_files(files, sizes, source))
        else:
            return single_part(State.LOST, f"{source}: that artifact is gone", component)
        return _mark_if_deleted(run, found)


def _mark_if_deleted(run: Run | None, found: Findings) -> Findings:
    marked = Findings()
    marked.absorb(found, partial(mark_deleted, deleted_run="run" if run and run.deleted else None))
    return marked


def _pinning_fix(component: Component, uri: RegistryUri) -> str:
    if component is Component.PROMPT:
        return 'mlflow.log_param("prompt_uri", prompt.uri)  # of the prompt that load_prompt gave'
    prefix = json.dumps(f"models:/{uri.name}/")
    return f'mlflow.log_param("model_uri", {prefix} + str(version))  # not the alias'
