"""Bytes on local files, `tf.io.gfile` and buckets, behind one interface."""

import os
import re
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

from jaxckpt.errors import UnsupportedError
from jaxckpt.redaction import redact_urls
from jaxckpt.storage.base import Chunks, Entry, Location, NewFile, Source
from jaxckpt.storage.local import LocalLocation
from jaxckpt.wording import worded

__all__ = ["Chunks", "Entry", "Location", "NewFile", "Path", "Source", "StorageName", "locate"]

Path: TypeAlias = str | os.PathLike[str]
StorageName: TypeAlias = Literal["auto", "local", "gfile", "obstore"]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_COLLAPSED_SCHEME = re.compile(r"(gs|s3|az|file):/(?!/)")


def locate(path: Path | Location, storage: StorageName = "auto") -> Location:
    """Picks the back end for a path. It does no I/O, and a `Location` is returned as it is."""
    if storage not in ("auto", "local", "gfile", "obstore"):
        raise ValueError(f'storage must be "auto", "local", "gfile" or "obstore", not {storage!r}.')
    if isinstance(path, Location):
        return path
    scheme, rest = _split(os.fsdecode(path))
    if storage == "auto":
        storage = _default_storage(scheme)
    if storage == "gfile":
        from jaxckpt.storage.gfile import locate_with_gfile

        return locate_with_gfile(scheme, rest)
    # obstore's own local store syncs nothing, so files stay with the local back end.
    if storage == "obstore" and scheme not in ("", "file"):
        from jaxckpt.storage.buckets import locate_in_bucket

        return locate_in_bucket(scheme, rest)
    if scheme not in ("", "file"):
        local = worded('storage="local"', cli="--storage local")
        raise UnsupportedError(f"{local} cannot open a {scheme}:// path.")
    return LocalLocation(rest)


def _split(path: str) -> tuple[str, str]:
    """The scheme, if any, and the rest, which for files is absolute."""
    if not path or "\0" in path:
        raise ValueError(f"{redact_urls(path)!r} is not a path.")
    # pathlib turns gs://bucket into gs:/bucket, which must not become a local folder named "gs:".
    found = _SCHEME.match(path) or _COLLAPSED_SCHEME.match(path)
    scheme, rest = (found[1].lower(), path[found.end() :]) if found else ("", path)
    if scheme not in ("", "file"):
        _check_holds_no_credentials(path)
        return scheme, rest.rstrip("/")
    if found and not found[0].endswith("//"):
        rest = f"/{rest}"
    elif found and rest.startswith("localhost/"):
        rest = rest.removeprefix("localhost")
    # Absolute now, so that a later chdir cannot move a run. Not abspath: it is wrong for "link/..".
    rest = os.path.expanduser(rest)
    return scheme, str(PurePosixPath(rest if os.path.isabs(rest) else f"{os.getcwd()}/{rest}"))


def _check_holds_no_credentials(path: str) -> None:
    """No back end would use them, and a path appears in logs, errors and metadata."""
    redacted = redact_urls(path)
    if redacted != path:
        raise ValueError(
            f"The path {redacted!r} holds credentials. Leave them out, and give them in the "
            "cloud's environment variables, such as AWS_SECRET_ACCESS_KEY or "
            "AZURE_STORAGE_SAS_TOKEN."
        )


def _default_storage(scheme: str) -> StorageName:
    if scheme in ("", "file"):
        return "local"
    if scheme in ("s3", "az"):
        return "obstore"
    # With neither library, obstore's error names the lighter of the two extras.
    if scheme == "gs" and (find_spec("obstore") or not find_spec("tensorflow")):
        return "obstore"
    return "gfile"
