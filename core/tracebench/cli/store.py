"""The `store` commands, which maintain a store of capsules and its legal holds."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracebench.cli.help_layout import group
from tracebench.cli.options import ConfigFile, DryRun, Format, FormatOption, TrackingUri, connect, option
from tracebench.cli.output import exit_on, print_result, tell
from tracebench.errors import BadInput, Damaged
from tracebench.text.safe_text import counted

if TYPE_CHECKING:
    from tracebench.store.objects import Objects

Store = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="PLACE", help="A folder, s3://… or 'local'. Default: the shared store, else local."
    ),
]
RunOrStore = Annotated[str | None, typer.Argument(metavar="RUN", help="Default: the whole store.")]


def _open(store: str | None, config: Path | None) -> "Objects":
    from tracebench.settings.config import load_settings
    from tracebench.store.locations import local_store, shared_store

    address = load_settings(config, store=store).store
    return shared_store(address) if address and address != "local" else local_store()


def check(store: Store = None, config: ConfigFile = None, output_format: FormatOption = Format.TABLE) -> None:
    """Verify every stored file (blob) and every capsule.

    Example: tracebench store check
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.maintain import stores
    from tracebench.report.capsules import problem_lines

    result = stores.check(_open(store, config), keys.load_trust())
    checked = f"{counted(result.blobs, 'blob')} and {counted(result.runs, 'run')} in {result.store}"
    headline = f"{counted(len(result.problems), 'problem')} among {checked}"
    print_result(result, [headline, *problem_lines(result.problems)], output_format)
    exit_on(problem.kind for problem in result.problems)


def gc(
    store: Store = None,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Remove the stored files (blobs) that no capsule and no open recording refers to.

    Example: tracebench store gc --dry-run
    """
    from tracebench.capsule.maintain import stores
    from tracebench.report.capsules import format_bytes

    result = stores.collect(_open(store, config), dry_run)
    line = f"{'Would remove' if dry_run else 'Removed'} {counted(result.blobs, 'blob')}, {format_bytes(result.bytes)}"
    print_result(result, [f"{line}, from {result.store}"], output_format)


def size(store: Store = None, config: ConfigFile = None, output_format: FormatOption = Format.TABLE) -> None:
    """Show the store's size, by kind of object.

    Example: tracebench store size
    """
    from tracebench.capsule.maintain import stores
    from tracebench.report.capsules import format_bytes

    result = stores.sizes(_open(store, config))
    rows = [
        f"  {kind:<10}{format_bytes(each.bytes):>11}  {counted(each.objects, 'object')}"
        for kind, each in result.sizes.items()
    ]
    print_result(result, [result.store, *rows], output_format)


def _hold_locations(run: str | None, tracking_uri: str | None, config: Path | None) -> list["Objects"]:
    """List every place that must carry the hold on a run, or on the whole store if `run` is None."""
    from tracebench.capsule.format.manifest import run_folder
    from tracebench.capsule.read.key_store import KeyStore
    from tracebench.capsule.read.location import tracker_location
    from tracebench.capsule.read.targets import find_run
    from tracebench.store.locations import local_store, shared_store

    settings, access = connect(tracking_uri, config, write=True)
    stores: list[Objects] = [local_store(create=True)]
    if settings.store:
        stores.append(shared_store(settings.store))
    if settings.key_store:
        stores.append(KeyStore(settings.key_store, create=True).objects)
    if run is None:
        return stores
    tracked = find_run(run, access)
    location = tracker_location(tracked)
    with_payloads = [location.storage(recording).data for recording in location.claims]
    return [location.records, *with_payloads, *(store.below(run_folder(location.run)) for store in stores)]


def hold(
    reason: Annotated[str, option("TEXT", "Shown to whoever tries to erase.")],
    run: RunOrStore = None,
    tracking_uri: TrackingUri = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Put a run, or the whole store, under a legal hold, which blocks `erase`.

    Example: tracebench store hold 99f975e2 --reason "case 2027-114"
    """
    from tracebench.capsule.maintain.holds import place_hold

    if not reason.strip():
        raise BadInput("a hold needs a reason")
    places = _hold_locations(run, tracking_uri, config)
    for place in places:
        place_hold(place, reason)
    _print_places("held", places, output_format)


def release(
    run: RunOrStore = None,
    tracking_uri: TrackingUri = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Lift the legal hold on a run or on the whole store. The two kinds are lifted separately.

    Example: tracebench store release 99f975e2
    """
    from tracebench.capsule.maintain.holds import release_hold

    places = [place for place in _hold_locations(run, tracking_uri, config) if _is_held(place)]
    for place in places:
        release_hold(place)
    if not places:
        note = (
            "the run has no hold of its own" if run else "the store has no hold; name a run to lift its own"
        )
        tell("note", note)
    _print_places("released", places, output_format)


def _is_held(place: "Objects") -> bool:
    from tracebench.capsule.maintain.holds import OnHold, require_no_hold

    try:
        require_no_hold(place)
    except (OnHold, Damaged):  # A hold that cannot be read blocks `erase` too.
        return True
    return False


def _print_places(done: str, places: list["Objects"], output_format: Format) -> None:
    locations = list(dict.fromkeys(place.location for place in places))
    result = {"schema": "tracebench/holds/v1", done: locations}
    print_result(result, [f"{done.capitalize()}: {location}" for location in locations], output_format)


app = group(check, gc, size, hold, release)
app.info.help = (
    "Check, clean up or measure the store of capsules, or set legal holds.\n\nExample: tracebench store check"
)
