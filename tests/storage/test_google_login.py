"""Each way to log in to `gs://`. No client here ever asks a machine for its identity."""

import base64
import itertools
import json
import os
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from jaxckpt.errors import StorageError
from jaxckpt.storage import bucket_client, locate
from jaxckpt.storage.bucket_settings import settings_for
from jaxckpt.storage.google_login import login_arguments
from jaxckpt.storage.obstore_runtime import import_obstore
from tests.storage.gcs_namespace import run_with_gcs


class Google(BaseHTTPRequestHandler):
    """The buckets "public" and "private", and a token service."""

    def answer(self):
        server = self.server
        self.rfile.read(int(self.headers.get("content-length", 0)))
        login = self.headers.get("authorization", "").removeprefix("Bearer ")
        if self.path.startswith("/exchange"):
            self.send_token("exchanged" if self.path == "/exchange" else None)
        elif login in ("", "none") and (self.command == "PUT" or "private" in self.path):
            self.send(401, b"")
        else:
            server.login = login
            self.send(200, b"content")

    do_GET = do_PUT = do_POST = answer

    def send_token(self, token):
        body = {"access_token": token, "expires_in": 3600, "token_type": "Bearer"}
        self.send(200 if token else 404, json.dumps(body if token else {"error": "no"}).encode())

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.send_header("ETag", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass


def service_account():
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return {
        "type": "service_account",
        "private_key": key.decode(),
        "private_key_id": "1",
        "client_email": "job@example.invalid",
    }


def every_login(_):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Google)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host, folder = f"127.0.0.1:{server.server_port}", Path(tempfile.mkdtemp())
    file = folder / "application_default_credentials.json"
    bucket_client.FIRST_PATIENCE_SECS, bucket_client.PATIENCE_SECS = 0.2, 2.0

    def login(bucket="private", *, write=False, **variables):
        variables |= {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
        variables |= {"GOOGLE_BASE_URL": f"http://{host}", "HOME": str(folder)}
        bucket_client._cached_client.cache_clear()
        with mock.patch.dict(os.environ, variables, clear=True):
            place = locate(f"gs://{bucket}/file")
            assert place.read_bytes() == b"content"
            if write:
                place.publish_bytes(b"new", replace=True)
        return server.login

    assert login(GOOGLE_BEARER_TOKEN="given") == "given"
    assert login(GOOGLE_AUTH_TOKEN_FOR_TESTING="given") == "given"
    assert login("public") == ""
    for bucket in ("public", "private"):
        with pytest.raises(StorageError, match="GOOGLE_APPLICATION_CREDENTIALS"):
            login(bucket, write=True)

    ways = [{"GOOGLE_APPLICATION_CREDENTIALS": str(file)}, {"CLOUDSDK_CONFIG": str(folder)}]
    file.write_text(json.dumps(service_account()))
    for variables in ways:
        signed = login(**variables).split(".")[1]
        assert b"job@example.invalid" in base64.urlsafe_b64decode(signed + "==")

    (folder / "identity").write_text("from the cluster")
    external = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"http://{host}/exchange",
        "credential_source": {"file": str(folder / "identity")},
    }
    file.write_text(json.dumps(external))
    for variables in ways:
        assert login(write=True, **variables) == "exchanged"
    (folder / ".config").mkdir()
    (folder / ".config/gcloud").symlink_to(folder)
    assert login() == "exchanged"

    # A login that fails is an error, and no reason to read a bucket as a stranger.
    refused = external | {"token_url": f"http://{host}/exchange/refused"}
    for content in (json.dumps(refused), json.dumps({"type": "unknown"}), "not JSON"):
        file.write_text(content)
        with pytest.raises(StorageError, match=file.name):
            login("public", **ways[0])


@pytest.mark.slow
def test_no_way_to_log_in_is_lost_with_obstore():
    run_with_gcs(every_login)


def test_the_login_of_gcloud_is_handed_to_obstore(tmp_path):
    file = tmp_path / "application_default_credentials.json"
    file.write_text(json.dumps({"type": "authorized_user"}))
    found = login_arguments({"CLOUDSDK_CONFIG": str(tmp_path)})
    assert found == {"application_credentials": str(file)}


def test_with_no_login_the_machines_identity_is_left_to_obstore(tmp_path):
    settings = settings_for("gs", {"CLOUDSDK_CONFIG": str(tmp_path)})
    assert settings.lacks_login and not settings.store


@pytest.mark.parametrize(
    ("is_public", "tries_without_identity", "expected"),
    [(False, 0, "signed"), (False, 2, "signed"), (True, 10**6, "unsigned"), (False, 10**6, None)],
)
def test_with_no_login_the_machines_identity_and_none_take_turns(
    moto, impatient, monkeypatch, tmp_path, is_public, tries_without_identity, expected
):
    """The request is a stand-in that fails as obstore's do. Nothing is sent."""
    if expected is not None:
        monkeypatch.setattr(bucket_client, "FIRST_PATIENCE_SECS", 60)
    environment = {"NO_GCE_CHECK": "true", "CLOUDSDK_CONFIG": str(tmp_path)}
    client = bucket_client.Client("gs", "bucket", environment | {"GOOGLE_BASE_URL": moto.address})
    errors, tries = import_obstore().exceptions, itertools.count()

    def request():
        if client._is_unsigned and is_public:
            return "unsigned"
        if client._is_unsigned:
            raise errors.UnauthenticatedError("Server returned non-2xx status code: 401")
        if next(tries) < tries_without_identity:
            raise errors.GenericError("Generic GCS error: Error performing token request: refused")
        return "signed"

    if expected is None:
        with pytest.raises(StorageError, match="GOOGLE_APPLICATION_CREDENTIALS"):
            client.send("read", request)
    else:
        assert client.send("read", request) == expected
