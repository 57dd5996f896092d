"""Turns the usual environment variables of each cloud into the settings of an obstore store."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from datetime import UTC
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from jaxckpt.errors import StorageError, UnsupportedError
from jaxckpt.redaction import REDACTED
from jaxckpt.storage.google_login import UNSIGNED, login_arguments

Environment: TypeAlias = Mapping[str, str]

_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_CONFIG", "NO_GCE_CHECK", "CURL_CA_BUNDLE")
_ADDRESS = re.compile(r"https?://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?(/[\w./%~-]*)?", re.ASCII)
_AWS_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# With any of these, obstore finds its own credentials and needs no profile.
_AWS_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)


class Settings(NamedTuple):
    """Arguments for a store. obstore reads the other variables itself."""

    store_class: str
    store: dict[str, Any]
    client: dict[str, Any]
    lacks_login: bool = False
    """No Google login is set up. The machine may have an identity, or the bucket be public."""


def cloud_environment() -> dict[str, str]:
    # A secret that was pasted into a file often ends in a line break.
    found = {
        name: value.strip() for name, value in os.environ.items() if name.startswith(_PREFIXES)
    }
    return {name: value for name, value in found.items() if value}


def settings_for(scheme: str, environment: Environment) -> Settings:
    kind, store, client, lacks_login = {"s3": _s3, "gs": _gcs, "az": _azure}[scheme](environment)
    store = {name: value for name, value in store.items() if value is not None}
    for name in {"endpoint", "aws_endpoint_url_s3", "base_url"} & store.keys():
        if not _ADDRESS.fullmatch(store[name]):
            raise StorageError(
                f"The endpoint for {scheme}:// must look like https://host:port, "
                f"not {_without_credentials(store[name])!r}. Credentials have variables "
                "of their own."
            )
        store[name] = store[name].rstrip("/")
        if store[name].startswith("http://"):
            client["allow_http"] = True
    return Settings(kind, store, client, lacks_login)


def _without_credentials(endpoint: str) -> str:
    """The endpoint is malformed, so it may be no URL that `redact_urls` would know."""
    endpoint = re.sub(r"^(\w+://)?.*@", rf"\1{REDACTED}@", endpoint, flags=re.DOTALL)
    return re.sub(r"([?#;]).+", rf"\1{REDACTED}", endpoint, flags=re.DOTALL)


def _first(environment: Environment, *names: str) -> str | None:
    return next((environment[name] for name in names if name in environment), None)


def _s3(environment: Environment) -> Settings:
    store: dict[str, Any] = {
        "endpoint": _first(environment, *_AWS_ENDPOINTS),
        "region": _first(environment, "AWS_REGION", "AWS_DEFAULT_REGION"),
        "access_key_id": environment.get("AWS_ACCESS_KEY_ID"),
        "secret_access_key": environment.get("AWS_SECRET_ACCESS_KEY"),
        "session_token": environment.get("AWS_SESSION_TOKEN"),
        # Files are deleted one at a time, and not every S3 server takes the bulk request.
        "disable_bulk_delete": True,
    }
    if not _first(environment, *_AWS_CREDENTIALS):
        if _has_aws_profile(environment):
            profile, store["credential_provider"] = _aws_profile()
            store["endpoint"] = store["endpoint"] or profile.get("endpoint_url")
            store["region"] = store["region"] or profile.get("region")
        elif environment.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            raise _no_aws_credentials()
    # obstore would take an empty variable for a value, so give it one under each of its names.
    store["region"] = store["region"] or "us-east-1"
    if store["endpoint"] is None and any(name in os.environ for name in _AWS_ENDPOINTS):
        store["endpoint"] = f"https://s3.{store['region']}.amazonaws.com"
    store["aws_endpoint_url_s3"] = store["endpoint"]
    client = {}
    if bundle := environment.get("AWS_CA_BUNDLE"):
        try:
            client["root_certificate"] = Path(bundle).expanduser().read_bytes()
        except OSError as error:
            raise StorageError(f"Cannot read AWS_CA_BUNDLE, {bundle}: {error.strerror}.") from error
    return Settings("S3Store", store, client)


def _has_aws_profile(environment: Environment) -> bool:
    files = (
        environment.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        environment.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    return "AWS_PROFILE" in environment or any(
        os.path.isfile(os.path.expanduser(file)) for file in files
    )


def _aws_profile() -> tuple[dict[str, Any], Callable[[], dict[str, Any]]]:
    """The profile's settings, and a function for its current keys. obstore reads no profiles."""
    try:
        import botocore.exceptions
        import botocore.session
    except ImportError as error:
        raise UnsupportedError(
            "An AWS profile needs botocore, which the extra jaxckpt[cloud] installs."
        ) from error
    session = botocore.session.Session()

    def current_keys() -> dict[str, Any]:
        credentials = session.get_credentials()
        if credentials is None:
            raise _no_aws_credentials()
        keys = credentials.get_frozen_credentials()
        # It has no public name. After a failed renewal, botocore gives keys that are past it.
        expiry = getattr(credentials, "_expiry_time", None)
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expiry and expiry.astimezone(UTC),
        }

    try:
        return session.get_scoped_config(), current_keys
    except botocore.exceptions.BotoCoreError as error:
        # Not chained: a parser's error quotes the line, which may hold a key.
        raise StorageError(f"Cannot use the AWS profile: {error}") from None


def _no_aws_credentials() -> StorageError:
    return StorageError(
        "There are no credentials for s3://. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
        "or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true for a public bucket."
    )


def _gcs(environment: Environment) -> Settings:
    login = login_arguments(environment)
    store: dict[str, Any] = {"base_url": environment.get("GOOGLE_BASE_URL"), **(login or {})}
    if login is None and environment.get("NO_GCE_CHECK", "").lower() == "true":
        store |= UNSIGNED  # The variable forbids asking the machine for its identity.
    client = {}
    # TensorFlow's client trusts these certificates, as is needed behind some proxies.
    with contextlib.suppress(KeyError, OSError):
        client["root_certificate"] = Path(environment["CURL_CA_BUNDLE"]).read_bytes()
    return Settings("GCSStore", store, client, lacks_login=login is None)


def _azure(environment: Environment) -> Settings:
    # obstore knows neither connection strings nor the names that the `az` command uses.
    pairs = environment.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    given = {name.strip(): value for name, _, value in (pair.partition("=") for pair in pairs)}
    if "AccountName" in given and "EndpointSuffix" in given:
        protocol = given.get("DefaultEndpointsProtocol", "https")
        address = f"{protocol}://{given['AccountName']}.blob.{given['EndpointSuffix']}"
        given.setdefault("BlobEndpoint", address)
    found = {**environment, **given}
    store = {
        "account_name": _first(
            found, "AccountName", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"
        ),
        "account_key": _first(
            found, "AccountKey", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"
        ),
        "sas_key": _first(found, "SharedAccessSignature", "AZURE_STORAGE_SAS_TOKEN"),
        "endpoint": _first(found, "BlobEndpoint", "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
    }
    if store["account_name"] is None and (
        host := re.match(r"https://(\w+)\.blob\.", store["endpoint"] or "")
    ):
        store["account_name"] = host[1]
    if store["account_name"] is None:
        raise StorageError(
            "az:// needs an account: set AZURE_STORAGE_ACCOUNT_NAME or "
            "AZURE_STORAGE_CONNECTION_STRING."
        )
    return Settings("AzureStore", store, {})
