"""The `keys` commands, which manage the signing key and the trusted keys."""

from pathlib import Path
from typing import Annotated

import typer

from tracebench.cli.help_layout import group
from tracebench.cli.options import Format, FormatOption, option
from tracebench.cli.output import emit, print_result, tell


def list_(output_format: FormatOption = Format.TABLE) -> None:
    """List your signing key, and the keys that are trusted or revoked.

    Example: tracebench keys list
    """
    from tracebench.capsule.crypto import keys

    trust, own = keys.load_trust(), keys.existing_signing_key()
    signing = keys.key_id(own.public_key()) if own else None
    rows = [
        {"id": key, "standing": trust.status(key), "signing": key == signing}
        for key in sorted({*trust.trusted, *trust.revoked})
    ]
    lines = [f"{row['id']}  {row['standing']}{'  (signs here)' if row['signing'] else ''}" for row in rows]
    result = {"schema": "tracebench/keys/v1", "keys": rows}
    print_result(result, lines or ["No keys yet: one is made on first use"], output_format)


def export(output: Annotated[Path | None, option("FILE", "Default: stdout.")] = None) -> None:
    """Print your public key, for others to trust.

    Example: tracebench keys export --output team.pem
    """
    from tracebench.capsule.crypto import keys

    emit(keys.public_pem(keys.signing_key().public_key()), output)


def trust(file: Annotated[Path, typer.Argument(metavar="FILE", help="Public keys in PEM.")]) -> None:
    """Trust the capsules that these public keys sign.

    Example: tracebench keys trust team.pem
    """
    from tracebench.capsule.crypto import keys

    public_keys = keys.public_keys(str(file), str(file))
    keys.trust(public_keys)
    for key in map(keys.key_id, public_keys):
        print(f"{key}  {keys.load_trust().status(key)}")


def rotate() -> None:
    """Destroy your private key and create a new one. Capsules signed by the old key still verify.

    Example: tracebench keys rotate
    """
    from tracebench.capsule.crypto import keys

    print(keys.rotate())
    tell("note", "give the new public key to those who verify your capsules: `tracebench keys export`")


def revoke(
    key: Annotated[str, typer.Argument(metavar="ID", help="A key's id, or a unique prefix.")],
    since: Annotated[
        str | None, option("DATE", "The earliest time of the key's theft. Default: now.")
    ] = None,
) -> None:
    """Stop trusting a key on this machine, except for signatures timestamped before --since.

    Example: tracebench keys revoke 3fa4c2d1
    """
    from tracebench.capsule.crypto import keys
    from tracebench.store import instants

    revoked, own = keys.revoke(key, instants.parse(since) if since else None), keys.existing_signing_key()
    print(f"{revoked}  revoked")
    if own and keys.key_id(own.public_key()) == revoked:
        tell("warning", "that is your signing key: nothing can be sealed until `tracebench keys rotate`")


app = group(list_, export, trust, rotate, revoke)
app.info.help = "Manage your signing key and the keys that you trust.\n\nExample: tracebench keys list"
