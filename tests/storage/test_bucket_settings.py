"""The variables and files with which people already set up their cloud's own tools."""

import os
import sys

import pytest

from jaxckpt.errors import StorageError, UnsupportedError
from jaxckpt.storage import locate
from jaxckpt.storage.bucket_settings import settings_for
from tests.storage.proxy import Proxy
from tests.storage.servers import AZURE_ACCOUNT, AZURE_KEY
from tests.storage.test_contract import put


@pytest.fixture
def signed(moto, monkeypatch):
    """A function that writes a file, and returns the headers that the server got."""
    with Proxy(moto.port) as proxy:
        moto.use(monkeypatch, "s3", proxy.port)
        name = moto.new_bucket()

        def write():
            assert put(locate(f"s3://{name}/file")).read_bytes() == b"content"
            return proxy.requests[-1].headers

        yield write


def drop_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.mark.parametrize("variable", ["AWS_REGION", "AWS_DEFAULT_REGION"])
def test_keys_token_and_region_sign_the_request(signed, monkeypatch, variable):
    monkeypatch.setenv(variable, "eu-west-3")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")
    headers = signed()
    assert "Credential=dummy-key/" in headers["authorization"]
    assert "/eu-west-3/s3/" in headers["authorization"]
    assert headers["x-amz-security-token"] == "dummy-token"


def test_pasted_values_may_have_line_breaks_and_a_last_slash(signed, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "pasted\r\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"] + "/\n")
    assert "Credential=pasted/" in signed()["authorization"]


def test_empty_variables_count_as_unset(signed, monkeypatch):
    for name in ("AWS_SESSION_TOKEN", "AWS_REGION", "AWS_ENDPOINT_URL_S3", "AWS_CA_BUNDLE"):
        monkeypatch.setenv(name, "")
    headers = signed()
    assert "/us-east-1/s3/" in headers["authorization"]
    assert not headers.get("x-amz-security-token")


def test_the_endpoint_for_s3_wins_over_the_general_one(signed, moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"] + "/\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.address)
    assert signed()["host"] in os.environ["AWS_ENDPOINT_URL_S3"]


@pytest.mark.parametrize("profile", ["default", "work"])
def test_a_profile_gives_keys_and_region(signed, monkeypatch, tmp_path, profile):
    drop_keys(monkeypatch)
    (tmp_path / "credentials").write_text(
        f"[{profile}]\naws_access_key_id = from-file\naws_secret_access_key = dummy\n"
        "region = eu-north-1\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
    authorization = signed()["authorization"]
    assert "Credential=from-file/" in authorization and "/eu-north-1/s3/" in authorization


def test_an_unknown_profile_is_named(signed, monkeypatch):
    drop_keys(monkeypatch)
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    with pytest.raises(StorageError, match="nobody"):
        signed()


@pytest.mark.parametrize("config", [None, "[default]\nregion = eu-north-1\n"])
def test_having_no_credentials_says_what_to_set(impatient, signed, monkeypatch, tmp_path, config):
    drop_keys(monkeypatch)
    if config:
        (tmp_path / "config").write_text(config)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(StorageError, match="Set AWS_ACCESS_KEY_ID"):
        signed()


@pytest.mark.parametrize("endpoint", ["127.0.0.1:9000", "http://", "http://a b", "s3://bucket"])
def test_an_endpoint_that_is_no_address_is_refused(endpoint):
    with pytest.raises(StorageError, match="must look like https://host:port"):
        settings_for("s3", {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "dummy"})


def test_plain_http_is_allowed_only_where_the_endpoint_asks_for_it():
    for endpoint, allowed in (("http://127.0.0.1:9", True), ("https://127.0.0.1:9", False)):
        settings = settings_for("s3", {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "dummy"})
        assert settings.client.get("allow_http", False) == allowed


def test_an_azure_connection_string_gives_account_key_and_endpoint():
    text = "DefaultEndpointsProtocol=https;AccountName=me;AccountKey=a2V5==;EndpointSuffix=invalid"
    assert settings_for("az", {"AZURE_STORAGE_CONNECTION_STRING": text}).store == {
        "account_name": "me",
        "account_key": "a2V5==",
        "endpoint": "https://me.blob.invalid",
    }
    with pytest.raises(StorageError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        settings_for("az", {})


@pytest.mark.ci
@pytest.mark.parametrize("style", ["connection string", "az command"])
def test_azure_takes_the_variables_of_its_own_tools(azurite, monkeypatch, style):
    azurite.use(monkeypatch, "az")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    if style == "connection string":
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string)
    else:
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", AZURE_ACCOUNT)
        monkeypatch.setenv("AZURE_STORAGE_KEY", AZURE_KEY)
    assert put(locate(f"az://{azurite.new_bucket()}/file")).read_bytes() == b"content"


def test_a_missing_obstore_names_the_extra(moto, monkeypatch):
    moto.use(monkeypatch, "s3")
    for name in ("obstore", "obstore.store", "obstore.exceptions"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UnsupportedError, match=r"jaxckpt\[cloud\]"):
        locate("s3://never-opened/run")
