"""Fetch part of a remote artifact. MLflow's repositories download only whole files."""

import posixpath
from contextlib import closing, suppress
from typing import Any

_BLOCK = 64 << 10


def fetch_range(repository: Any, key: str, start: int, end: int) -> bytes | None:
    """Return the bytes from `start` up to `end`, or None if the repository cannot fetch a range."""
    from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

    headers = {"Range": f"bytes={start}-{end - 1}"}
    if hasattr(repository, "_get_s3_client"):
        return _from_s3(repository, key, headers)
    if not isinstance(repository, HttpArtifactRepository):
        return None
    with closing(_request(repository, key, headers | {"Accept-Encoding": "identity"})) as reply:
        reply.raise_for_status()
        at, data = start if reply.status_code == 206 else 0, bytearray()  # A server may ignore the range.
        for block in reply.iter_content(_BLOCK):
            data += block[max(0, start - at) : end - at]
            if (at := at + len(block)) >= end:
                break
        return bytes(data)


def _request(repository: Any, key: str, headers: dict[str, str]) -> Any:
    from mlflow.environment_variables import MLFLOW_S3_IGNORE_TLS
    from mlflow.utils.request_utils import cloud_storage_http_request
    from mlflow.utils.rest_utils import http_request
    from requests import HTTPError

    # A server in front of a bucket would fetch the whole file before it sent any, so prefer a presigned URL.
    can_presign = ("_is_artifacts_presigned_only", "_is_multipart_download_enabled")
    if any(getattr(repository, each, bool)() for each in can_presign):
        with suppress(HTTPError):  # The server cannot sign URLs after all.
            signed = repository._get_presigned_download_url(key)
            return cloud_storage_http_request(
                "get",
                signed.url,
                headers={**(signed.headers or {}), **headers},
                stream=True,
                verify=not MLFLOW_S3_IGNORE_TLS.get(),
            )
    return http_request(repository._host_creds, f"/{key}", "GET", extra_headers=headers, stream=True)


def _from_s3(repository: Any, key: str, options: dict[str, str]) -> bytes | None:
    if "SSECustomerKey" in (repository.get_s3_file_upload_extra_args() or {}):
        return None  # MLflow knows how to send that key.
    bucket, root = repository.parse_s3_compliant_uri(repository.artifact_uri)
    reply = repository._get_s3_client().get_object(
        Bucket=bucket,
        Key=posixpath.join(root, key),
        **options,
        **getattr(repository, "_bucket_owner_params", {}),
    )
    with closing(reply["Body"]) as body:
        return bytes(body.read())
