"""Builds a recorded Python environment again, from the capsule or from wheels that match the record, and caches it."""

import os
import platform
import shutil
import subprocess
import tomllib
import zipfile
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec

from tracebench.environment import uv
from tracebench.environment.differences import library_of
from tracebench.environment.distributions import OWN, files_digest, found_in, installed
from tracebench.environment.recorded import Package, Wanted
from tracebench.errors import BadInput, Damaged, Unreachable
from tracebench.process.parallel import parallel_map
from tracebench.store import blobs, durable, strict_json
from tracebench.store.folder import FolderObjects
from tracebench.store.locations import home
from tracebench.store.objects import is_safe_key
from tracebench.text.safe_text import mask_secrets, shorten


class Environment(NamedTuple):
    """A Python, and a folder of packages for it."""

    python: uv.Python
    packages: Path
    notes: tuple[str, ...]


def _listed(names: list[str]) -> str:
    return shorten(", ".join(names), 200)


def _packages_in(prefix: Path, python: uv.Python) -> Path:
    return prefix / "lib" / f"python{python.name.split()[1].rpartition('.')[0]}" / "site-packages"


def rebuild(wanted: Wanted) -> Environment:
    """Raises Unreachable, and names what cannot be had."""
    runtime, here = wanted.runtime, f"{platform.system()} {platform.machine()}"
    if runtime.system != here:
        raise Unreachable(f"the environment was recorded on {runtime.system}, and this machine is {here}")
    python = uv.find_python(runtime.python)
    fetched = {name: each for name, each in wanted.listed().items() if name not in wanted.held}
    unchecked = [name for name, each in fetched.items() if not each.files_sha256]
    if (sources := uv.sources(must_be_named=bool(unchecked))) is None:
        raise BadInput(
            f"the record has no hash of {_listed(unchecked)}, and a stranger may own such a name on the public index: "
            + uv.HOW_TO_NAME
        )
    state = [
        python.name,
        {name: each.model_dump() for name, each in fetched.items()},
        {name: digest for name, (_, digest) in wanted.held.items()},
        [] if runtime.used is not None else [uv.OWN_PYTHON.name, *sorted(wanted.libraries)],
    ]
    folder = home() / "environments" / blobs.digest_of(strict_json.canonical(state))[:32]
    if not folder.is_dir():
        _build(wanted, fetched, python, sources, folder)
    how = "the capsule's own packages" if not fetched else "packages from an index"
    notes = [f"it ran in the recorded environment, rebuilt on {python.name} with {how}"]
    if python.name != runtime.python:
        notes.append(f"{runtime.python} is not on this machine, so {python.name} stood in for it")
    if unchecked:
        notes.append(
            "warning: the record has versions and no hashes, so the packages are only those that the index has today"
        )
    return Environment(python, _packages_in(folder, python), tuple(notes))


def _build(
    wanted: Wanted, fetched: Mapping[str, Package], python: uv.Python, sources: list[str], folder: Path
) -> None:
    durable.make_folder(home(), 0o700)
    durable.make_folder(staged := durable.temporary_name(folder.parent))
    try:
        durable.make_folder(packages := _packages_in(staged, python))
        install = ("pip", "install", "--python", python.executable, "--prefix", staged, *sources)
        try:
            if wanted.runtime.used is None:
                # Only what its models need, and what that requires. All that was installed may be gigabytes.
                needed = set(map(library_of, wanted.libraries))
                names = [name for name in fetched if library_of(name) in needed or not needed]
                if python.name.rpartition(".")[0] != uv.OWN_PYTHON.name.rpartition(".")[0]:
                    names += [each.name for each in installed()[OWN].requires("")]  # Ours are built for ours.
                uv.run(*install, "--constraint", "pins.txt", *names, pins=_pins(fetched))
            elif fetched:
                uv.run(*install, "--no-deps", "--requirement", "pins.txt", pins=_pins(fetched))
        except Unreachable as error:
            raise Unreachable(
                f"a recorded package cannot be had as a wheel for {python.name}; {error}"
            ) from None
        _require_match(packages, fetched, is_whole=wanted.runtime.used is not None)
        parallel_map(lambda name: _unpack(wanted, name, packages), list(wanted.held), os.cpu_count() or 1)
        # The worker cannot write, so it would compile each module at every start. -S keeps the packages' code from running.
        compiling = [
            python.executable,
            "-I",
            "-S",
            "-m",
            "compileall",
            "-qq",
            "-j0",
            "-x",
            "/tests/",
            "-d",
            _packages_in(folder, python),
            packages,
        ]
        subprocess.run(list(map(str, compiling)), capture_output=True)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another replay has just built it.
                raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _pins(packages: Mapping[str, Package]) -> list[str]:
    """A wheel that was installed from a file or an address is looked for there."""

    def pin(name: str, package: Package) -> str:
        origin = urlsplit(package.origin or "")
        is_there = origin.scheme in ("http", "https") or (
            origin.scheme == "file" and os.path.isfile(unquote(origin.path))
        )
        is_wheel = is_there and origin.path.endswith(".whl") and len(origin.geturl().split()) == 1
        return (
            f"{name} @ {origin.geturl()}"
            if is_wheel and package.files_sha256
            else f"{name}=={package.version}"
        )

    return [pin(*each) for each in packages.items()]


def _hash_of(path: Path) -> str:
    with path.open("rb") as stream:
        return "sha256=" + urlsafe_b64encode(file_digest(stream, "sha256").digest()).decode().rstrip("=")


def _require_match(folder: Path, recorded: Mapping[str, Package], is_whole: bool) -> None:
    """Each RECORD must be the recorded one, and the files must be those that a RECORD lists. Packages may share a file."""
    found = found_in([str(folder)])
    lists = {name: each.files() for name, each in found.items()}
    listed, paths = {pair for each in lists.values() for pair in each.items()}, set().union(*lists.values())
    for path, _ in list(FolderObjects(folder).walk()):
        if path not in paths and ".dist-info/" not in path:
            (folder / path).unlink()

    def differs(name: str) -> bool:
        package, record = found.get(name), recorded.get(name)
        if not (package and record) or package.version != record.version:
            return True
        return record.files_sha256 is not None and (
            record.files_sha256 != files_digest(lists[name])
            or not all(
                (folder / each).is_file() and (each, _hash_of(folder / each)) in listed
                for each in lists[name]
            )
        )

    names = sorted(found.keys() | recorded.keys() if is_whole else found.keys() & recorded.keys())
    if wrong := [
        name for name, is_wrong in zip(names, parallel_map(differs, names, 4), strict=True) if is_wrong
    ]:
        record = recorded.get(wrong[0])
        was = f"{record.version} ({', '.join(record.tags) or 'no tag'})" if record else "not installed"
        raise Unreachable(
            f"the wheel of {_listed(wrong)} on offer is not the one that was recorded, so it was not used: {wrong[0]} was "
            f"{was}. If you have that wheel, {uv.HOW_TO_NAME}"
        )


def _unpack(wanted: Wanted, name: str, folder: Path) -> None:
    place, digest = wanted.held[name]
    blobs.copy_out(place, digest, file := folder / f"{name}.zip")
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if not is_safe_key(member.filename):
                    raise zipfile.BadZipFile
                (target := folder / member.filename).parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)  # It may be a link into uv's own cache.
                os.chmod(archive.extract(member, folder), 0o755 if member.external_attr >> 16 & 1 else 0o644)
    except zipfile.BadZipFile:
        raise Damaged(f"the sealed files of {name} are not a plain archive") from None
    file.unlink()


def pylock(wanted: Wanted) -> tuple[str, str | None]:
    """A PEP 751 lock file of the recorded versions, and why it has no wheels if it has none."""
    packages, version = wanted.listed(), wanted.runtime.python.split()[1]
    found, failure = {}, None
    try:
        flags = ("--no-deps", "--no-header", "--format", "pylock.toml", "--python-version", version)
        locked = uv.run(
            "pip", "compile", *flags, *(uv.sources(False) or ()), "pins.txt", pins=_pins(packages)
        )
        found = {each["name"]: each for each in tomllib.loads(locked).get("packages", [])}
    except (Unreachable, BadInput) as error:
        failure = f"the lock file has versions and no wheels, so an installer will refuse it: {error}"
    entries = [
        {
            **found.get(name, {"name": name}),
            "version": each.version,
            "tool": {OWN: each.model_dump(exclude={"version"}, exclude_none=True)},
        }
        for name, each in packages.items()
    ]
    minor = version.rpartition(".")[0]
    document = {
        "lock-version": "1.0",
        "created-by": OWN,
        "requires-python": f"=={minor}.*",
        "packages": entries,
    }
    note = "# The wheels are those that the index has today. `tracebench replay --env recorded` checks their files.\n"
    return note + mask_secrets(msgspec.toml.encode(document).decode()), failure
