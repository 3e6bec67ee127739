"""The time zone and the locale: recorded as part of the runtime, and restored in the clean room."""

import json
import locale
import os
import subprocess
import tempfile
import time
import zoneinfo
from base64 import b64decode, b64encode
from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from io import BytesIO
from pathlib import Path

from pydantic import BaseModel

SETTINGS_VARIABLE = "TRACEBENCH_LOCAL_SETTINGS"
"""Hands the settings to the clean room's worker."""
_SYSTEM_ZONE = "/etc/localtime"
_ZONE_FILE_LIMIT = 1 << 15
_CATEGORIES = ("LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")
_SAMPLE_INSTANT = 1_700_000_000
_sample_local_time = partial(time.localtime, _SAMPLE_INSTANT)


def is_locale_variable(name: str) -> bool:
    return name in ("LANG", "LANGUAGE") or name.startswith("LC_")


class LocalSettings(BaseModel):
    """The field `local` of `runtime.json`."""

    time_zone: str
    """A value for `TZ`."""
    zone_rules: str | None
    """The zone's file, in base64. The replaying machine may lack the zone, or have newer rules for it."""
    locale: dict[str, str]
    """The locale in force for each category."""
    encoding: str
    """The default of `open`."""
    variables: dict[str, str]
    """`LANG` and the like, from which `setlocale` takes its default."""

    def start_variables(self) -> dict[str, str]:
        """Return the environment variables for a worker. It gets the zone's rules only if this machine's differ."""
        is_same_here = "/" not in self.time_zone[:2] and self.zone_rules == _encoded_rules(self.time_zone)
        return {
            **{name: value for name, value in self.variables.items() if is_locale_variable(name)},
            "PYTHONUTF8": str(
                int(self.encoding == "utf-8")
            ),  # This holds even if the locale is not installed.
            SETTINGS_VARIABLE: json.dumps(
                [self.time_zone, None if is_same_here else self.zone_rules, self.locale]
            ),
        }

    def absent_locales(self) -> list[str]:
        """List the locales that the job chose and that this machine lacks. Python itself chooses only `LC_CTYPE`."""
        chosen = {name for category, name in self.locale.items() if category != "LC_CTYPE"} - {"C", "POSIX"}
        return sorted(name for name in chosen if _normalized(name) not in _installed_locales())


def fingerprint() -> Hashable:
    """Return a value that changes with the settings. It is taken at every decision."""
    return os.environ.get("TZ"), _sample_local_time().tm_gmtoff, locale.setlocale(locale.LC_ALL)


def current_settings() -> LocalSettings:
    return LocalSettings(
        time_zone=(zone := _time_zone()),
        zone_rules=_encoded_rules(zone),
        locale={category: locale.setlocale(getattr(locale, category)) for category in _CATEGORIES},
        encoding=locale.getpreferredencoding(False).lower(),
        variables={name: os.environ[name] for name in os.environ if is_locale_variable(name)},
    )


def restore_settings() -> None:
    """In a worker, put the recorded settings in force. Replayed code may have changed them since the last time."""
    if SETTINGS_VARIABLE not in os.environ:
        return
    zone, rules, locales = json.loads(os.environ[SETTINGS_VARIABLE])
    os.environ["TZ"] = f":{_zone_file(rules)}" if rules else zone
    time.tzset()
    for category in locales.keys() & _CATEGORIES:
        with suppress(locale.Error):  # `absent_locales` reports it.
            locale.setlocale(getattr(locale, category), locales[category])


@cache
def _zone_file(rules: str) -> str:
    with tempfile.NamedTemporaryFile(delete=False) as file:
        file.write(b64decode(rules))
    return file.name


def _rules(zone: str) -> bytes | None:
    """Return the file that a value of `TZ` names. None if there is none, as for `EST5EDT,M3.2.0,M11.1.0`."""
    path = Path(os.environ.get("TZDIR") or "/usr/share/zoneinfo", zone.removeprefix(":"))
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size < _ZONE_FILE_LIMIT:
            return data if (data := path.read_bytes()).startswith(b"TZif") else None
    return None


def _encoded_rules(zone: str) -> str | None:
    return b64encode(rules).decode() if (rules := _rules(zone)) else None


def _time_zone() -> str:
    """A job may set `TZ` and never call `tzset`. The system's zone then stays in force."""
    if (chosen := os.environ.get("TZ")) is None:
        return _system_zone()
    return _system_zone() if _is_in_force(chosen) is False and _is_in_force(_system_zone()) else chosen


def _system_zone() -> str:
    """Name the system's zone. In a container its file is often a copy, whose name is unknown."""
    if (rules := _rules(_SYSTEM_ZONE)) is None:
        return "UTC"
    name = os.path.realpath(_SYSTEM_ZONE).partition("/zoneinfo/")[2]
    return name if _rules(name) == rules else _SYSTEM_ZONE


def _is_in_force(zone: str) -> bool | None:
    """Compare a zone's offset with the C library's. Return None if the zone has no file."""
    if (rules := _rules(zone)) is None:
        return None
    offset = datetime.fromtimestamp(_SAMPLE_INSTANT, zoneinfo.ZoneInfo.from_file(BytesIO(rules))).utcoffset()
    return offset is not None and offset.total_seconds() == _sample_local_time().tm_gmtoff


def _normalized(name: str) -> str:
    return name.lower().replace("-", "")


@cache
def _installed_locales() -> frozenset[str]:
    with suppress(OSError):
        listed = subprocess.run(["locale", "-a"], capture_output=True, text=True, errors="replace")
        return frozenset(map(_normalized, listed.stdout.split()))
    return frozenset()
