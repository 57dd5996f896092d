"""Tries a folder with the calls that a commit makes, before any training depends on it."""

import contextlib
import errno

from jaxckpt.errors import StorageError
from jaxckpt.storage.base import Location, temporary_name
from jaxckpt.storage.stale_handles import errno_of

_REFUSED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.EXDEV)


def try_commit(folder: Location) -> None:
    # New names each time, because GCS and R2 allow one write a second to a name.
    written, published = folder / temporary_name(), folder / temporary_name()
    folder.make_folder()
    try:
        written.write([b"\n"], 1)
        written.delete()
        _publish(published)
    finally:
        for probe in (written, published):
            with contextlib.suppress(StorageError):
                probe.delete()


def is_full(error: StorageError) -> bool:
    return errno_of(error) in (errno.ENOSPC, errno.EDQUOT)


def _publish(probe: Location) -> None:
    try:
        probe.publish_bytes(b"\n", replace=False)
    except StorageError as error:
        if errno_of(error) not in _REFUSED:
            raise
        raise StorageError(
            f"No step can be committed in {probe.parent}: its file system has neither links nor "
            "renames. If it is a mounted bucket, name the bucket itself, as in s3://bucket/run. "
            f"({error})"
        ) from error
