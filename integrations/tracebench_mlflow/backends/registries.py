"""Read a registered model or prompt from MLflow's own registry, Databricks' or a Unity Catalog."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mlflow.exceptions import MlflowException

from tracebench.errors import Unreachable
from tracebench.store.objects import Objects
from tracebench_mlflow.backends.errors import mlflow_request
from tracebench_mlflow.backends.interface import PROMPT_FLAG, PROMPT_TEXT, Registered, Version, from_millis
from tracebench_mlflow.backends.repository import RepositoryObjects

_UNKNOWN_DATE = 1 << 62
"""Later than any run. A catalog does not promise that a new version changes its model's date."""


def all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while True:
        page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return


def is_catalog(uri: str) -> bool:
    return uri.startswith(("databricks-uc", "uc:"))


def require_full_name(uri: str, store: Any, name: str) -> None:
    """Refuse a short name in a catalog. It is not "deleted": it may mean another registry or Spark's schema."""
    if is_catalog(uri) and name.count(".") < 2 and not getattr(store, "spark", None):
        raise Unreachable(
            f"{name} is not a CATALOG.SCHEMA.NAME: if it is in another registry, set MLFLOW_REGISTRY_URI"
        )


def catalog_files(uri: str, store: Any, copy: str) -> Objects:
    """Open a catalog's own copy of a version, with the temporary credential that it gives."""
    from mlflow.store.artifact import unity_catalog_models_artifact_repo as managed
    from mlflow.store.artifact import unity_catalog_oss_models_artifact_repo as open_source

    kind: Any = (
        open_source.UnityCatalogOSSModelsArtifactRepository
        if uri.startswith("uc:")
        else managed.UnityCatalogModelsArtifactRepository
    )
    # Its constructor opens the default tracking store, which would create or migrate ./mlflow.db.
    version = kind.__new__(kind)
    version.registry_uri, version.client = uri, store
    version.model_name, _, version.model_version = copy.removeprefix("models:/").rpartition("/")
    with mlflow_request(uri):
        return RepositoryObjects(version._get_artifact_repo(), copy, None)


def read_registered(store: Any, uri: str, name: str) -> Registered | None:
    in_catalog = is_catalog(uri)
    try:
        model = store.get_registered_model(name)
    except MlflowException as error:
        code = error.error_code
        if code != "RESOURCE_DOES_NOT_EXIST" and not (in_catalog and code == "NOT_FOUND"):
            raise
        return _catalog_prompt(store, name) if uri.startswith("databricks-uc") else None
    query = f'name = "{name}"' if "'" in name else f"name = '{name}'"
    # The public `tags` hides this flag, and a search leaves prompts out unless it asks for them.
    if model._tags.get(PROMPT_FLAG) == "true":
        query += f" AND tag.`{PROMPT_FLAG}` = 'true'"
    versions = all_pages(partial(store.search_model_versions, query, max_results=1000))
    return Registered(
        name,
        _UNKNOWN_DATE if in_catalog else from_millis(model.last_updated_timestamp),
        {alias: int(number) for alias, number in model.aliases.items()},
        {int(each.version): _version(each, in_catalog) for each in versions},
        in_catalog,
    )


def _version(version: Any, has_copy: bool) -> Version:
    return Version(
        number=int(version.version),
        created=from_millis(version.creation_timestamp),
        stage=version.current_stage or "None",
        source=version.source or "",
        run_id=version.run_id or None,
        tags=version._tags,  # In a catalog's search results, `tags` is a method that raises.
        copy=f"models:/{version.name}/{version.version}" if has_copy else None,
    )


def _catalog_prompt(store: Any, name: str) -> Registered | None:
    """Read a prompt from Databricks, which keeps prompts apart from models."""
    if store.get_prompt(name) is None:
        return None
    aliases, versions, token = dict[str, int](), dict[int, Version](), None
    while True:
        page = store.search_prompt_versions(name, page_token=token)
        prompts = (store.get_prompt_version(name, each.version) for each in page.prompt_versions)
        for prompt in filter(None, prompts):
            text = prompt.template if isinstance(prompt.template, str) else json.dumps(prompt.template)
            created, tags = _millis(prompt.creation_timestamp), {PROMPT_FLAG: "true", PROMPT_TEXT: text}
            versions[prompt.version] = Version(prompt.version, from_millis(created), "None", "", None, tags)
            aliases |= dict.fromkeys(prompt.aliases, prompt.version)
        if not (token := page.next_page_token):
            return Registered(name, _UNKNOWN_DATE, aliases, versions, True)


def _millis(time: Any) -> int:
    return int(time.ToMilliseconds() if hasattr(time, "ToMilliseconds") else time or 0)
