from pathlib import Path
from unittest.mock import Mock

import pytest

from tracebench_mlflow.backends.repository import open_repository


def test_a_download_in_parts_works_while_the_interpreter_exits(monkeypatch):
    http = pytest.importorskip("mlflow.store.artifact.http_artifact_repo")
    if not hasattr(http, "download_chunk"):
        pytest.skip("this MLflow downloads in one request")
    files = open_repository("http://127.0.0.1:9/api/2.0/mlflow-artifacts/artifacts/0", "http://127.0.0.1:9")
    vars(files._repository).update(
        list_artifacts=lambda _: [Mock(path="a", is_dir=False, file_size=5)],
        _is_artifacts_presigned_only=lambda: True,
        _get_presigned_download_url=lambda _: Mock(file_size=5),
    )
    monkeypatch.setattr(
        http, "download_chunk", lambda **part: Path(part["download_path"]).write_text("bytes")
    )
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert files.read("a", 10) == b"bytes"
