"""One contract for every place that holds bytes."""

import os
from pathlib import Path

import pytest

from tests.support.servers import free_port
from tracebench.errors import BadInput, Unreachable
from tracebench.store.bucket import BucketObjects
from tracebench.store.folder import FolderObjects
from tracebench.trackers.interface import AccessOptions, open_run


@pytest.fixture(params=["folder", "s3", "proxied"])
def objects(request):
    if request.param == "folder":
        return FolderObjects(Path("objects").resolve())
    if request.param == "s3":
        return BucketObjects(request.getfixturevalue("bucket"))
    import mlflow

    uri, _ = request.getfixturevalue("mlflow_server")
    client = mlflow.MlflowClient(uri)
    run = client.create_run(client.create_experiment(os.urandom(4).hex()))
    return open_run(run.info.run_id, AccessOptions(uri, write=True)).attachments()


@pytest.mark.slow
def test_objects_are_put_read_listed_and_deleted(objects):
    large = os.urandom(9 << 20)
    Path("large").write_bytes(large)
    objects.put_file("a/b/large", Path("large"))
    objects.put("a/empty", b"")
    objects.put("ab", b"old")
    objects.put("ab", b"new")

    assert dict(objects.walk("a")) == {"a/b/large": len(large), "a/empty": 0}
    assert dict(objects.below("a").walk("b")) == {"b/large": len(large)}
    assert (objects.read("ab", 10), objects.read("a/empty", 10)) == (b"new", b"")
    with objects.open("a/b/large") as stream:
        stream.seek(5)
        assert stream.read() == large[5:]
    parts = [objects.part("a/b/large", start, 4) for start in (7, len(large) - 1, len(large))]
    assert parts == [large[7:11], large[-1:], b""]
    with pytest.raises(BadInput, match="over the limit"):
        objects.read("ab", 2)

    for _ in range(2):
        objects.delete("ab")
    assert objects.size("ab") is None and not list(objects.walk("nothing"))
    with pytest.raises(FileNotFoundError):
        objects.open("ab")


@pytest.mark.parametrize("key", ["../x", "/x", "a/../../x", "C:/x", "a\\..\\x"])
def test_no_key_leaves_its_place(key):
    with pytest.raises(BadInput):
        FolderObjects(Path("objects")).put(key, b"")


def test_a_bucket_that_refuses_us_is_not_empty(bucket):
    os.environ["AWS_SECRET_ACCESS_KEY"] = "dummy-but-wrong"
    with pytest.raises(Unreachable):
        BucketObjects(bucket).size("x")
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(Unreachable):
        list(BucketObjects(bucket).walk())


def test_a_bucket_that_does_not_exist_is_unreachable_not_empty(bucket):
    with pytest.raises(Unreachable):
        BucketObjects("s3://no-such-bucket/store").size("x")
