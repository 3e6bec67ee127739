"""Parse the ids, URIs, UI links and paths with which a user names an MLflow run, model, trace or store."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

_RUN_ID = re.compile(r"(?:runs:/+)?([0-9a-fA-F]{1,32})|runs:/+([0-9a-fA-F]{32})/.*")
_UI_URL = re.compile(r"(https?://[^#?]+?)/*(?:\?[^#]*)?#(/.*)")
_MODEL_URI = re.compile(r"(models|prompts):/+([^@/]+)(?:@([^/]+)|/([^/]+))?/?")
EVERYTHING = "all"
LOGGED_MODEL_ID = re.compile(r"m-[0-9a-f]{32}")
GROUP_ID = r"traces-(\w+)-(\d{8})(?:-(m-[0-9a-f]{32}))?"
_TRACE_ID = re.compile(r"tr-[0-9a-zA-Z]{1,64}")


class Target(NamedTuple):
    """A parsed locator: a run id, a model URI, a trace id or a group of traces, and the tracking URI if the locator has one."""

    run: str | None = None
    model_uri: str | None = None
    tracking_uri: str | None = None
    trace: str | None = None
    group: str | None = None


class RegistryUri(NamedTuple):
    """The parts of a `models:/` or `prompts:/` URI."""

    scheme: str
    name: str
    alias: str | None
    selector: str | None
    """A version number, a stage, or `latest`."""


def parse_registry_uri(uri: str) -> RegistryUri | None:
    match = _MODEL_URI.fullmatch(uri)
    return RegistryUri(*match.groups()) if match else None


def _split_ui_url(url: str) -> tuple[str, str] | None:
    """Split a URL of MLflow's UI into the server, with its workspace if it names one, and the route."""
    if not (match := _UI_URL.fullmatch(url)):
        return None
    workspace = re.search(r"[?&]workspace=([\w-]+)", url)
    return match[1] + (f"?workspace={workspace[1]}" if workspace else ""), match[2]


def parse(locator: str) -> Target | None:
    if match := _RUN_ID.fullmatch(locator):
        return Target(run=(match[1] or match[2]).lower())
    if _TRACE_ID.fullmatch(locator):
        return Target(trace=locator)
    if re.fullmatch(GROUP_ID, locator):
        return Target(group=locator)
    if locator.startswith("models:/") and parse_registry_uri(locator):
        return Target(model_uri=locator)
    if LOGGED_MODEL_ID.fullmatch(locator):
        return Target(model_uri=f"models:/{locator}")
    if page := _split_ui_url(locator):
        server, route = page
        if trace := re.search(rf"[/=]({_TRACE_ID.pattern})", route):
            return Target(trace=trace[1], tracking_uri=server)
        if run := re.search(r"/runs/([0-9a-f]{32})", route):
            return Target(run=run[1], tracking_uri=server)
        if logged := LOGGED_MODEL_ID.search(route):
            return Target(model_uri=f"models:/{logged[0]}", tracking_uri=server)
        if version := re.match(r"/models/([^/]+)/versions/(\d+)", route):
            return Target(model_uri=f"models:/{unquote(version[1])}/{version[2]}", tracking_uri=server)
    folder = Path(os.path.abspath(locator))
    if re.fullmatch(r"[0-9a-f]{32}", folder.name) and os.path.isdir(folder):
        store = folder.parent.parent
        return Target(run=folder.name, tracking_uri=str(store.parent if store.name == ".trash" else store))
    return None


def scope_at(url: str) -> tuple[str, str] | None:
    """Return the server and the scope in a URL of MLflow's UI."""
    if not (page := _split_ui_url(url)):
        return None
    server, route = page
    if experiment := re.match(r"/experiments/(\d+)", route):
        return server, experiment[1]
    if model := re.match(r"/models/([^/?]+)(?:/versions(/\d+))?", route):
        return server, f"models:/{unquote(model[1])}{model[2] or ''}"
    return server, EVERYTHING


def is_store(locator: str) -> bool:
    if re.match(r"(?:sqlite|postgresql|mysql|mssql)(?:\+\w+)?://|https?://[^/]+/*$", locator):
        return True
    path = Path(os.path.expanduser(locator))
    if os.path.isfile(path):
        return path.suffix in (".db", ".sqlite", ".sqlite3")
    return os.path.isdir(path) and any(each.parent.name.isdigit() for each in path.glob("*/meta.yaml"))
