"""Read an AWS profile's credentials, region and endpoint. obstore itself reads only variables and roles."""

import os
from datetime import timedelta
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from tracebench.errors import import_extra

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_CREDENTIALS_TTL = timedelta(minutes=9)
"""boto3 guarantees only that the credentials it returns last another ten minutes."""


def endpoint_variable() -> str:
    return os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or ""


def profile_options() -> dict[str, Any]:
    """Return arguments for obstore's `S3Store`. As in the AWS CLI, variables outrank the profile."""
    has_named_profile = bool(os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE"))
    paths = (os.path.expanduser(os.environ.get(name) or default) for name, default in _FILES.items())
    if not (has_named_profile or (any(map(os.path.isfile, paths)) and find_spec("boto3"))):
        return {}
    session = import_extra("boto3", "s3", "an AWS profile").Session(region_name=os.environ.get("AWS_REGION"))
    options: dict[str, Any] = {"region": session.region_name} if session.region_name else {}
    if has_named_profile or session.get_credentials():
        from obstore.auth.boto3 import Boto3CredentialProvider

        provider = options["credential_provider"] = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
        provider()  # An expired login is reported now, and in boto3's own words.
    if not endpoint_variable():
        endpoint = session.client("s3").meta.endpoint_url
        if not _is_standard(urlsplit(endpoint).hostname or "", session.region_name):
            options["endpoint"] = endpoint
    return options


def _is_standard(host: str, region: str | None) -> bool:
    return host in ("s3.amazonaws.com", f"s3.{region}.amazonaws.com")
