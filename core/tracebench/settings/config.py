"""Loads the settings. Flags override TRACEBENCH_* variables, which override tracebench.toml or [tool.tracebench]."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from tracebench.errors import BadInput
from tracebench.evidence.names import Kind, Names
from tracebench.evidence.record import ALWAYS_NEEDED, Component
from tracebench.scoring.drift import Scenario
from tracebench.scoring.profiles import ProfileName
from tracebench.text.user_files import decode

SIZE_LIMIT = 1 << 20
LONGEST_HORIZON = 365_000
Level = Literal["replayable", "reconstructable"]

_DAYS_IN = {"": 1, "d": 1, "w": 7, "m": 30, "y": 365}
_ONLY_IN_FILES = {"version", "absent", "tables", "names", "drift", "retirements"}
"""Every other setting can also be given as a TRACEBENCH_* variable."""


def parse_days(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,9})\s*([dwmy]?)", str(value).strip().lower())
    if not match or (days := int(match[1]) * _DAYS_IN[match[2]]) > LONGEST_HORIZON:
        raise ValueError(f"'{value}' is not a number of days such as 30, 6m or 10y (at most 1000y)")
    return days


def _split_days(value: object) -> list[str]:
    return [part for part in re.split(r"[,;\s]+", str(value)) if part]


def parse_day_list(text: str, flag: str) -> list[int]:
    try:
        return sorted({parse_days(part) for part in _split_days(text) or [text]})
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Days = Annotated[int, BeforeValidator(parse_days)]
_Patterns = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


class _Section(BaseModel):
    """The base of the config's tables. It is immutable, and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ComponentNames(_Section):
    """Patterns for the params, tags, artifacts and columns under which a project logs one component."""

    params: _Patterns = ()
    tags: _Patterns = ()
    artifacts: _Patterns = ()
    columns: _Patterns = ()


class Settings(_Section):
    """All the settings, merged from flags, environment variables and the config file."""

    version: Literal[1] = 1
    tracking_uri: str | None = None
    store: str | None = None
    key_store: str | None = None
    timestamp_url: str | None = None
    timestamp_root: str | None = None
    raise_errors: bool = False
    payloads: Literal["full", "digests"] = "full"
    experiment: str = "tracebench-decisions"
    segment_seconds: PositiveFloat = 60
    finish_seconds: PositiveFloat = 300
    subject_column: str | None = None
    prove: bool = True
    prove_seconds: PositiveFloat = 120
    seal_packages: bool = False
    proved: bool = False
    horizons: tuple[_Days, ...] = (30, 90, 365)
    profile: ProfileName = "auto"
    strict: bool = False
    level: Level = "replayable"
    require: _Days | None = None
    absent: Annotated[tuple[Component, ...], BeforeValidator(_as_list)] = ()
    tables: _Patterns = ()
    names: dict[Component, ComponentNames] = {}
    drift: Scenario = Scenario()
    retirements: dict[str, date] = {}

    @field_validator("horizons", mode="before")
    @classmethod
    def _split_horizons(cls, value: object) -> object:
        if isinstance(value, str | int):
            value = _split_days(value)
        if not value:
            raise ValueError("give at least one horizon")
        return value

    @field_validator("absent")
    @classmethod
    def _reject_always_needed(cls, components: tuple[Component, ...]) -> tuple[Component, ...]:
        if needed := [component for component in components if component in ALWAYS_NEEDED]:
            raise ValueError(f"every decision has a {needed[0]}, so it cannot be declared absent")
        return components

    @field_validator("key_store", "timestamp_root")
    @classmethod
    def _make_absolute(cls, place: str | None) -> str | None:
        """Resolve a relative path now, since a job may change its working folder before it seals."""
        return os.path.abspath(os.path.expanduser(place)) if place and "://" not in place else place or None

    @field_validator("key_store")
    @classmethod
    def _require_outside_store(cls, place: str | None, others: ValidationInfo) -> str | None:
        store = cls._make_absolute(others.data.get("store"))
        if place and store and f"{place}/".startswith(f"{store.rstrip('/')}/"):
            raise ValueError("it is inside `store`, so the keys would be copied with the data: move it out")
        return place

    @field_validator("timestamp_url")
    @classmethod
    def _require_http(cls, url: str | None) -> str | None:
        if url and not url.startswith(("http://", "https://")):
            raise ValueError("it must start with http:// or https://")
        return url or None

    def all_horizons(self) -> list[int]:
        return sorted({*self.horizons, *([] if self.require is None else [self.require])})

    def known_names(self) -> Names:
        declared = {
            kind: {
                pattern: component
                for component, names in self.names.items()
                for pattern in getattr(names, kind)
            }
            for kind in get_args(Kind)
        }
        return Names(declared, self.tables, self.subject_column)


def load_settings(file: Path | None = None, **flags: object) -> Settings:
    names = (name for name in Settings.model_fields if name not in _ONLY_IN_FILES)
    environment = {name: os.environ.get(f"TRACEBENCH_{name.upper()}") or None for name in names}
    if file is None and (named := os.environ.get("TRACEBENCH_CONFIG")):
        file = Path(named)
    file, values = (file, _read_settings(file)) if file else _discover()
    origins = {name: f"{file}: {name}" for name in values}
    for layer, template in ((environment, "TRACEBENCH_{upper}"), (flags, "--{flag}")):
        for name, value in layer.items():
            if value is not None:
                values[name] = value
                origins[name] = template.format(upper=name.upper(), flag=name.replace("_", "-"))
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise BadInput(_explain_error(error, origins)) from None


def _discover() -> tuple[Path | None, dict[str, Any]]:
    """Find the config file in the working folder, or in a parent up to the root of the repository."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (file := folder / "tracebench.toml").is_file():
            return file, _read_settings(file)
        project = folder / "pyproject.toml"
        has_section = project.is_file() and re.search(r"tool\W+tracebench", _read_text(project))
        if has_section and (values := _read_settings(project)):
            return project, values
        if (folder / ".git").exists():
            break
    return None, {}


def _read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(SIZE_LIMIT + 1)
        if len(data) > SIZE_LIMIT:
            raise BadInput(f"{file} is over the limit of {SIZE_LIMIT:,} bytes for a config")
        return decode(data)
    except OSError as error:
        raise BadInput(f"cannot read the config {file}: {error.strerror}") from None
    except UnicodeError as error:
        raise BadInput(f"cannot read the config {file}: {error}") from None


def _read_settings(file: Path) -> dict[str, Any]:
    text = _read_text(file)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is not valid TOML: {error}") from None
    if file.name == "pyproject.toml" or set(document) == {"tool"}:
        tools = document.get("tool")
        document = tools.get("tracebench", {}) if isinstance(tools, dict) else {}
    if not isinstance(document, dict):
        raise BadInput(f"{file}: tool.tracebench must be a table")
    return document


def _explain_error(error: ValidationError, origins: Mapping[str, str]) -> str:
    first = error.errors()[0]
    path = [part for part in first["loc"] if isinstance(part, str) and part != "[key]"]
    where = ".".join([origins[path[0]], *path[1:]])
    if first["type"] != "extra_forbidden":
        return f"{where}: {first['msg'].removeprefix('Value error, ')}"
    known = [*Settings.model_fields, *Scenario.model_fields, *ComponentNames.model_fields]
    close = [name for name in difflib.get_close_matches(path[-1], known, 1) if name != path[-1]]
    return f"{where} is not a setting" + (f"; did you mean {close[0]}?" if close else " here")
