import io
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from tracebench.store.locations import shared_store
from tracebench_mlflow.backends.repository import open_repository


def test_a_download_in_parts_works_while_the_interpreter_exits(monkeypatch):
    http = pytest.importorskip("mlflow.store.artifact.http_artifact_repo")
    if not hasattr(http, "download_chunk"):
        pytest.skip("this MLflow downloads in one request")
    files = open_repository("http://127.0.0.1:9/api/2.0/mlflow-artifacts/artifacts/0", "http://127.0.0.1:9")
    vars(files._repository).update(
        list_artifacts=lambda: [Mock(path="a", is_dir=False, file_size=5)],
        _is_artifacts_presigned_only=lambda: True,
        _get_presigned_download_url=lambda _: Mock(file_size=5),
    )
    monkeypatch.setattr(
        http, "download_chunk", lambda **part: Path(part["download_path"]).write_text("bytes")
    )
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert files.read("a", 10) == b"bytes"


DATA = bytes(range(251)) * 4000


def assert_reads_parts(files):
    for start, length in ((0, 10), (70_000, 70_000), (len(DATA) - 8, 100), (len(DATA), 5), (3, 0)):
        assert files.part("tables/a b.csv", start, length) == DATA[start : start + length]
    with pytest.raises(FileNotFoundError):
        files.part("tables/none.csv", 0, 10)


def test_a_server_sends_only_the_part_that_is_asked_for(faulty_proxy):
    files = open_repository(f"mlflow-artifacts:/0/{os.urandom(16).hex()}/artifacts", faulty_proxy.uri)
    files.put("tables/a b.csv", DATA)
    assert_reads_parts(files)
    assert faulty_proxy.sent < len(DATA) / 10


def test_a_download_stops_early_if_the_server_ignores_the_range(monkeypatch):
    from requests import Response

    class Body(io.BytesIO):
        def close(self):
            self.closed_at = self.tell()

    reply = Response()
    reply.status_code, reply.raw = 200, Body(DATA)
    files = open_repository("http://127.0.0.1:9/api/2.0/mlflow-artifacts/artifacts/0", "http://127.0.0.1:9")
    monkeypatch.setattr(files, "size", lambda _: len(DATA))
    monkeypatch.setattr("tracebench_mlflow.backends.ranges._request", lambda *_: reply)
    assert files.part("a", 70_000, 70_000) == DATA[70_000:140_000]
    assert reply.raw.closed_at < len(DATA) / 4


def test_a_bucket_sends_only_the_part_that_is_asked_for(bucket, monkeypatch):
    os.environ["MLFLOW_S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    shared_store(bucket, create=True).put("tables/a b.csv", DATA)
    files = open_repository(bucket, "sqlite:///unused.db")
    monkeypatch.delattr(type(files._repository), "_download_file")
    assert_reads_parts(files)
