"""Finds the credentials for `gs://`, in every place where TensorFlow or obstore would look."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from datetime import UTC
from pathlib import Path
from typing import Any

from jaxckpt.errors import StorageError, UnsupportedError
from jaxckpt.redaction import redact_text

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_OBSTORES_OWN_VARIABLES = (
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)
_TYPES_THAT_OBSTORE_READS = ("service_account", "authorized_user")

UNSIGNED: dict[str, Any] = {"skip_signature": True, "bearer_token": "none"}
"""Without a token, obstore would still ask the machine for one before it writes."""
NO_LOGIN = (
    "No Google credentials were found, so the request was not signed. Run `gcloud auth "
    "application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
)


def login_arguments(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the arguments with which a `GCSStore` logs in; None if no login is set up."""
    if environment.get("GOOGLE_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y"):
        return {}
    if any(name in environment for name in _OBSTORES_OWN_VARIABLES):
        return {}
    if "GOOGLE_AUTH_TOKEN_FOR_TESTING" in environment:  # TensorFlow's name for a ready token.
        return {"bearer_token": environment["GOOGLE_AUTH_TOKEN_FOR_TESTING"]}
    path = _credentials_file(environment)
    if path is None:
        return None
    credentials = _read(path)
    if credentials.get("type") in _TYPES_THAT_OBSTORE_READS:
        return {"application_credentials": str(path)}
    return {"credential_provider": _token_provider(credentials, path)}


def _credentials_file(environment: Mapping[str, str]) -> Path | None:
    if "GOOGLE_APPLICATION_CREDENTIALS" in environment:
        return Path(os.path.expanduser(environment["GOOGLE_APPLICATION_CREDENTIALS"]))
    folder = os.path.expanduser(environment.get("CLOUDSDK_CONFIG", "~/.config/gcloud"))
    path = Path(folder, "application_default_credentials.json")
    return path if os.path.isfile(path) else None


def _read(path: Path) -> dict[str, Any]:
    if str(path).startswith("{"):
        raise StorageError(
            "GOOGLE_APPLICATION_CREDENTIALS must name a file. For the key itself, set "
            "GOOGLE_SERVICE_ACCOUNT_KEY."
        )
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise StorageError(
            f"Cannot read the Google credentials {path}: {error.strerror}."
        ) from None
    except (ValueError, TypeError):
        raise StorageError(f"The Google credentials {path} are not a JSON object.") from None


def _token_provider(description: dict[str, Any], path: Path) -> Callable[[], dict[str, Any]]:
    """For the kinds that only Google's library knows: external accounts and impersonation."""
    try:
        import google.auth
        import google.auth.credentials
        import google.auth.exceptions
        import google.auth.transport.requests
    except ImportError as error:
        raise UnsupportedError(
            f"The Google credentials {path} need google-auth, which the extra jaxckpt[cloud] "
            "installs."
        ) from error

    def failure(error: Exception) -> StorageError:
        return StorageError(f"Cannot log in with {path}: {redact_text(str(error))}")

    try:
        # The warning is about files from strangers, and this one is the user's own. Given the
        # scopes here, the library would ask another service for a project that we do not need.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            unscoped, _ = google.auth.load_credentials_from_dict(description)  # type: ignore[no-untyped-call]
    except (google.auth.exceptions.GoogleAuthError, ValueError) as error:
        raise failure(error) from None
    credentials = google.auth.credentials.with_scopes_if_required(unscoped, _SCOPES)  # type: ignore[no-untyped-call]

    def current_token() -> dict[str, Any]:
        try:
            credentials.refresh(google.auth.transport.requests.Request())
        except google.auth.exceptions.GoogleAuthError as error:
            raise failure(error) from None
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
        return {"token": credentials.token, "expires_at": expiry}

    return current_token
