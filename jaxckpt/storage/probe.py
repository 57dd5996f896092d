"""Tries a folder with the calls that a commit makes, before any training depends on it."""

import contextlib
import errno

from jaxckpt.errors import ConflictError, StorageError
from jaxckpt.storage.base import Location

_NAME = ".jaxckpt-probe"
_REFUSED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.EXDEV)


def try_commit(folder: Location) -> None:
    probe = folder / _NAME
    folder.make_folder()
    try:
        probe.write([b"\n"], 1)
        probe.delete()
        _publish(probe)
    finally:
        with contextlib.suppress(StorageError):
            probe.delete()


def is_full(error: StorageError) -> bool:
    return _errno(error) in (errno.ENOSPC, errno.EDQUOT)


def _publish(probe: Location) -> None:
    try:
        with contextlib.suppress(ConflictError):  # Another job is trying too.
            probe.publish_bytes(b"\n", replace=False)
    except StorageError as error:
        if _errno(error) not in _REFUSED:
            raise
        raise StorageError(
            f"No step can be committed in {probe.parent}: its file system has neither links nor "
            "renames. If it is a mounted bucket, name the bucket itself, as in s3://bucket/run. "
            f"({error})"
        ) from error


def _errno(error: StorageError) -> int | None:
    return getattr(error.__cause__, "errno", None)
