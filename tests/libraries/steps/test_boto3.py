"""AWS operations are steps. The real boto3 asks a server on loopback, and no two of its answers are the same."""

import json
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.cli import shares

SECRETS = ("dummy-from-the-file", "dummy-from-the-role", "dummy-in-the-vault", "dummy-parameter")


def event(kind, body):
    fields = {":event-type": kind, ":message-type": "event", ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in fields.items()
    )
    payload = json.dumps(body).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


class Aws(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        asked = self.headers.get("x-amz-target", self.path).replace(".", "/").rpartition("/")[2]
        self.server.requests.append((self.command, asked))
        number = len(self.server.requests)
        deltas = ({"delta": {"text": f"{number}{each}"}, "contentBlockIndex": 0} for each in "ab")
        body = {
            "converse": {"output": {"message": {"role": "assistant", "content": [{"text": str(number)}]}}},
            "converse-stream": b"".join(event("contentBlockDelta", each) for each in deltas),
            "GetItem": {"Item": {"score": {"N": f"{number}.5"}}},
            "GetSecretValue": {"SecretString": json.dumps({"bureau": [SECRETS[2]], "engine": "postgres"})},
            "GetParameter": {"Parameter": {"Type": "SecureString", "Value": SECRETS[3]}},
            "letter": b"",
            "absent": b"<Error><Code>NoSuchKey</Code></Error>",
            "role": {
                "AccessKeyId": "dummy",
                "SecretAccessKey": SECRETS[1],
                "Token": SECRETS[1],
                "Expiration": "2099-01-01T00:00:00Z",
            },
        }.get(asked, b"file %03d" % number)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(404 if asked == "absent" else 200)
        headers = {"content-length": len(body), "x-amz-crc32": zlib.crc32(body), "etag": '"e"'}
        for header in {**headers, "x-amz-meta-owner": number}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_POST = do_PUT = do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def aws(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Aws)
    server.requests = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    (tmp_path / "config").write_text("[default]\nregion = eu-west-1\n[profile loans]\nregion = eu-north-1\n")
    (tmp_path / "logins").write_text(
        f"[loans]\naws_access_key_id = dummy\naws_secret_access_key = {SECRETS[0]}\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    server.environment = {
        "AWS_ENDPOINT_URL": address,
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{address}/role",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "logins"),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    yield server
    server.shutdown()
    server.server_close()


def test_storage_and_secrets_replay_with_no_credentials_and_nothing_is_written_twice(ran, aws):
    job = ran(
        """
        import io, json, tempfile, boto3, tracebench

        s3 = boto3.Session(profile_name="loans").client("s3")

        class Lender:
            def __init__(self):
                self.table, self.vault = boto3.resource("dynamodb").Table("people"), boto3.client("secretsmanager")

            @tracebench.decision
            def score(self, who):
                login = json.loads(self.vault.get_secret_value(SecretId="bureau")["SecretString"])
                other = boto3.Session().client("ssm").get_parameter(Name="n")["Parameter"]["Value"]
                found = self.table.get_item(Key={"id": f"{who} {login['bureau'][0]} {other}"})
                return found["Item"]["score"] * 2, login["engine"]

        @tracebench.decision
        def file(who):
            try:
                found = s3.get_object(Bucket="files", Key=who)
            except s3.exceptions.NoSuchKey as error:
                return error.response["Error"]["Code"]
            s3.put_object(Bucket="files", Key="letter", Body=b"declined")
            s3.download_fileobj("files", who, copy := io.BytesIO())
            with tempfile.TemporaryDirectory() as folder:
                s3.download_file("files", who, f"{folder}/copy")
                saved = open(f"{folder}/copy").read()
            return found["Body"].read().decode(), found["Metadata"], found["ContentLength"], copy.getvalue().decode(), saved

        file("ann"), file("absent"), Lender().score("ann")
        """,
        environment=aws.environment,
    )
    asked = list(aws.requests)
    assert job.answers() == [
        ["file 001", {"owner": "1"}, 8, "file 004", "file 006"],
        "NoSuchKey",
        [f"{2 * len(asked) + 1}.0", "postgres"],
    ]
    put = job.shown()[0]["steps"][1]
    assert (put["name"], put["request"]["Key"]) == ("s3.PutObject", "letter")
    job.assert_exact(3)
    assert aws.requests == asked and ("GET", "role") in asked and not any(map(job.holds, SECRETS))


def test_bedrock_and_sagemaker_replay_and_count_as_hosted_models(ran, aws):
    job = ran(
        """
        import boto3, tracebench

        bedrock = boto3.client("bedrock-runtime")

        @tracebench.decision
        def decide(how):
            asked = {"modelId": "amazon.nova-pro-v1:0", "messages": [{"role": "user", "content": [{"text": "Why?"}]}]}
            if how == "converse":
                return bedrock.converse(**asked)["output"]["message"]["content"][0]["text"]
            if how == "stream":
                return [each["contentBlockDelta"]["delta"]["text"] for each in bedrock.converse_stream(**asked)["stream"]]
            if how == "invoke":
                with bedrock.invoke_model(modelId=asked["modelId"], body="{}")["body"] as body:
                    return body.read().decode()
            return boto3.client("sagemaker-runtime").invoke_endpoint(EndpointName="risk", Body="1,2")["Body"].read(4).decode()

        for how in ("converse", "stream", "invoke", "sagemaker"):
            decide(how)
        """,
        environment=aws.environment,
    )
    assert job.answers() == ["2", ["3a", "3b"], "file 004", "file"]
    job.assert_exact(4)
    audit = job.audit()
    assert shares(audit) == [0] * 3 and shares(audit, "reconstructable_pct")[0] == 100
