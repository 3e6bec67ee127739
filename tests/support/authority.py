"""A real timestamp authority on loopback: `openssl ts`, behind a small HTTP server."""

import os
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

CONFIG = """
[tsa]
default_tsa = own
[own]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
certs = chain.pem
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
"""


def _certificate(name, issuer, lasts, is_authority):
    key, subject, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string(f"CN={name}"),
        datetime.now(UTC),
    )
    issuer_name, issuer_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    made = x509.CertificateBuilder(
        issuer_name,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        (now - timedelta(1)).replace(tzinfo=None),
        (now + lasts).replace(tzinfo=None),
    ).add_extension(x509.BasicConstraints(is_authority, None), critical=True)
    if not is_authority:
        made = made.add_extension(
            x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.TIME_STAMPING]), critical=True
        )
    return made.sign(issuer_key, hashes.SHA256()), key


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        authority, query = self.server.authority, self.rfile.read(int(self.headers["content-length"]))
        authority.is_answering.wait(30)
        reply = authority.change(authority.reply(query)) if authority.is_up else b""
        self.send_response(200 if authority.is_up else 503)
        self.send_header("content-length", len(reply))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class Authority:
    """Its chain has an intermediate certificate, as real ones do. `root` is the file that an auditor is given."""

    def __init__(self, folder, lasts=timedelta(365)):
        folder.mkdir()
        root = _certificate("Root of a test", None, timedelta(3650), True)
        middle = _certificate("Middle", root, timedelta(3650), True)
        signer = _certificate("Timestamps", middle, lasts, False)
        for name, [certificate, _] in {"root": root, "chain": middle, "signer": signer}.items():
            (folder / f"{name}.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        (folder / "signer.key").write_bytes(
            signer[1].private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        (folder / "tsa.cnf").write_text(CONFIG)
        self.folder, self.root, self.is_up, self.change = (
            folder,
            folder / "root.pem",
            True,
            lambda reply: reply,
        )
        self.is_answering, self._lock = threading.Event(), threading.Lock()
        self.is_answering.set()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.server.authority, self.server.handle_error = self, lambda *_: None
        self.url = f"http://127.0.0.1:{self.server.server_port}/tsr"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def reply(self, query):
        with self._lock:
            (self.folder / "query").write_bytes(query)
            command = ["openssl", "ts", "-reply", "-config", "tsa.cnf", "-queryfile", "query"]
            return subprocess.run(command, cwd=self.folder, capture_output=True, check=True).stdout

    def close(self):
        self.is_answering.set()
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture
def authority(tmp_path):
    made = Authority(tmp_path / "authority")
    os.environ["TRACEBENCH_TIMESTAMP_URL"] = made.url
    yield made
    made.close()
