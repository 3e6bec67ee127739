"""AWS profiles, against a loopback server that notes how each request was signed."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tracebench.errors import Unreachable
from tracebench.store.aws import profile_options
from tracebench.store.bucket import BucketObjects

pytest.importorskip("boto3")
pytestmark = pytest.mark.slow

SSO = """[profile work]
sso_session = company
sso_account_id = 1
sso_role_name = auditor
region = eu-north-1
[sso-session company]
sso_start_url = {url}/start
sso_region = eu-north-1
"""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):  # The SSO service's exchange of a token for keys.
        keys = {"accessKeyId": "dummy-sso", "secretAccessKey": "dummy", "sessionToken": "dummy"}
        self._send(json.dumps({"roleCredentials": keys | {"expiration": 4 * 10**12}}).encode())

    def do_PUT(self):
        self.server.signed.append(
            re.search(r"Credential=(.*?)/\d+/(.*?)/", self.headers["Authorization"]).groups()
        )
        self._send(b"")

    def _send(self, body):
        self.send_response(200)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def aws(tmp_path):
    """An empty ~/.aws, and no variable but the endpoint."""
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
        del os.environ[f"AWS_{name}"]
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.signed, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.folder = tmp_path / ".aws"
        server.folder.mkdir()
        os.environ.update(HOME=str(tmp_path), AWS_ENDPOINT_URL=server.url)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def key_and_region(aws):
    BucketObjects("s3://evidence/prod").put("x", b"")
    return aws.signed[-1]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("dummy-default", "eu-west-1")),
        ({"AWS_PROFILE": "work"}, ("dummy-work", "ap-south-1")),
        ({"AWS_PROFILE": "work", "AWS_REGION": "us-west-2"}, ("dummy-work", "us-west-2")),
        ({"AWS_DEFAULT_REGION": "us-west-2"}, ("dummy-default", "us-west-2")),
        ({"AWS_ACCESS_KEY_ID": "dummy-set", "AWS_SECRET_ACCESS_KEY": "dummy"}, ("dummy-set", "eu-west-1")),
    ],
)
def test_a_profile_gives_the_key_and_region_that_variables_do_not(aws, variables, expected):
    (aws.folder / "config").write_text("[default]\nregion = eu-west-1\n[profile work]\nregion = ap-south-1\n")
    keys = "[{0}]\naws_access_key_id = dummy-{0}\naws_secret_access_key = dummy\n"
    (aws.folder / "credentials").write_text(keys.format("default") + keys.format("work"))
    os.environ.update(variables)
    assert key_and_region(aws) == expected


def test_a_profile_can_name_its_own_server(aws):
    settings = f"aws_access_key_id = dummy\naws_secret_access_key = dummy\nendpoint_url = {aws.url}"
    (aws.folder / "config").write_text(f"[default]\n{settings}\n")
    del os.environ["AWS_ENDPOINT_URL"]
    assert profile_options()["endpoint"] == aws.url  # Checked first, so that no request can go elsewhere.
    assert key_and_region(aws) == ("dummy", "us-east-1")


def test_an_sso_login_is_used_and_its_lack_is_reported(aws, monkeypatch):
    for provider in ("credentials.SSOProvider", "tokens.SSOTokenProvider"):  # They read HOME when imported.
        monkeypatch.setattr(f"botocore.{provider}._SSO_TOKEN_CACHE_DIR", str(aws.folder / "sso/cache"))
    (aws.folder / "config").write_text(SSO.format(url=aws.url))
    os.environ["AWS_PROFILE"] = "work"
    with pytest.raises(Unreachable, match="SSO"):
        key_and_region(aws)
    token = Path(aws.folder, "sso/cache", f"{hashlib.sha1(b'company').hexdigest()}.json")
    token.parent.mkdir(parents=True)
    token.write_text(json.dumps({"accessToken": "dummy", "expiresAt": "2099-01-01T00:00:00Z"}))
    assert key_and_region(aws) == ("dummy-sso", "eu-north-1")


def test_a_mistyped_profile_is_named_and_no_other_key_is_tried(aws):
    os.environ.update(AWS_PROFILE="wrok", AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
    with pytest.raises(Unreachable, match="wrok"):
        key_and_region(aws)
    assert not aws.signed
