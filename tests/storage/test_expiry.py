"""A token that expires, or a source of credentials that fails once, costs no save."""

import json
import shlex
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import jaxckpt
from jaxckpt import StorageError
from jaxckpt.buffers import MIB
from jaxckpt.storage import locate
from jaxckpt.storage.bucket_settings import cloud_environment, settings_for
from tests.storage.test_bucket_settings import drop_keys
from tests.storage.test_contract import put

pytestmark = pytest.mark.parametrize("server", ["moto"], indirect=True)


@pytest.fixture
def profile(proxy, monkeypatch, tmp_path):
    """Returns a function that writes the default profile, which is the only source of keys."""
    drop_keys(monkeypatch)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return lambda *lines: (tmp_path / "config").write_text("\n".join(["[default]", *lines]))


def credential_process(folder, first="", **fields):
    keys = json.dumps({"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"} | fields)
    (folder / "keys.sh").write_text(f"{first}\necho {shlex.quote(keys)}\n")
    return f"credential_process = sh {folder}/keys.sh"


def test_a_provider_that_fails_once_is_asked_again(bucket, profile, tmp_path):
    fail_once = f"if mkdir {tmp_path}/failed; then exit 1; fi"
    profile(credential_process(tmp_path, fail_once))
    jaxckpt.save(f"{bucket}/model", {"w": 1})
    assert (tmp_path / "failed").exists() and jaxckpt.load(f"{bucket}/model") == {"w": 1}


def test_a_provider_that_always_fails_is_named(bucket, profile, impatient, tmp_path):
    profile(credential_process(tmp_path, "echo The vault is sealed >&2; exit 1"))
    with pytest.raises(StorageError, match="The vault is sealed"):
        jaxckpt.steps(f"{bucket}/run")


@pytest.mark.parametrize("minutes", [3, 600])
def test_obstore_gets_the_real_expiry_of_the_keys(profile, tmp_path, minutes):
    expiry = datetime.now(UTC) + timedelta(minutes=minutes)
    profile(credential_process(tmp_path, SessionToken="dummy", Expiration=expiry.isoformat()))
    provider = settings_for("s3", cloud_environment()).store["credential_provider"]
    assert provider()["expires_at"] == expiry


@pytest.mark.parametrize("expires_at", ["PUT", "GET", "HEAD", "a part"])
def test_keys_that_have_expired_are_read_anew(bucket, proxy, profile, expires_at):
    def expire(request):
        if request.method == expires_at or (request.is_part and expires_at == "a part"):
            profile("aws_access_key_id = new", "aws_secret_access_key = dummy")
            return "expired" if "Credential=old/" in request.headers["authorization"] else None
        return None

    profile("aws_access_key_id = old", "aws_secret_access_key = dummy")
    put(locate(f"{bucket}/file"))
    proxy.fault = expire
    values = np.arange(9 * MIB // 4 if expires_at == "a part" else 9, dtype="u4")
    jaxckpt.save(f"{bucket}/model", values)
    assert np.array_equal(jaxckpt.load(f"{bucket}/model"), values) and proxy.faults


def test_a_401_is_tried_again_but_only_once_for_a_login_that_never_worked(bucket, proxy):
    proxy.fault = lambda request: 401
    with pytest.raises(StorageError, match="401"):
        locate(f"{bucket}/run").entries()
    assert proxy.faults == 2
    proxy.fault = lambda request: None
    file = put(locate(f"{bucket}/file"))
    proxy.fail_first_tries(401, times=3)
    assert file.read_bytes() == b"content"
