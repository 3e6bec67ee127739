"""The ways in which people name an MLflow run or model."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

_RUN_ID = re.compile(r"(?:runs:/+)?([0-9a-fA-F]{1,32})|runs:/+([0-9a-fA-F]{32})/.*")
_UI_URL = re.compile(r"(https?://[^#?]+?)/*(?:\?[^#]*)?#(/.*)")
_MODEL_URI = re.compile(r"(models|prompts):/+([^@/]+)(?:@([^/]+)|/([^/]+))?/?")
LOGGED_MODEL_ID = re.compile(r"m-[0-9a-f]{32}")


class Target(NamedTuple):
    run: str | None = None
    model_uri: str | None = None
    tracking_uri: str | None = None


class RegistryUri(NamedTuple):
    scheme: str
    name: str
    alias: str | None
    selector: str | None
    """A version number, a stage, or `latest`."""


def parse_registry_uri(uri: str) -> RegistryUri | None:
    match = _MODEL_URI.fullmatch(uri)
    return RegistryUri(*match.groups()) if match else None


def parse(locator: str) -> Target | None:
    if match := _RUN_ID.fullmatch(locator):
        return Target(run=(match[1] or match[2]).lower())
    if locator.startswith("models:/") and parse_registry_uri(locator):
        return Target(model_uri=locator)
    if LOGGED_MODEL_ID.fullmatch(locator):
        return Target(model_uri=f"models:/{locator}")
    if match := _UI_URL.fullmatch(locator):
        server, route = match.groups()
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
