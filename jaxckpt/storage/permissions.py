"""Gives a file that replaces another the same mode and group, so that a private one stays so."""

import contextlib
import os
import stat
from typing import NamedTuple

from jaxckpt.storage.base import Location


class Permissions(NamedTuple):
    """The mode and the owners of a file or folder on a mounted file system."""

    mode: int
    user: int
    group: int

    @property
    def is_private(self) -> bool:
        return not (self.mode & stat.S_IRGRP and self.mode & stat.S_IROTH)


def permissions_of(place: Location) -> Permissions | None:
    """Returns None if nothing is there, or if the storage has no modes."""
    if place.local_path is None:
        return None
    try:
        status = os.stat(place.local_path)
    except OSError:
        return None
    return Permissions(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)


def give_permissions(place: Location, permissions: Permissions | None) -> None:
    """Does what this process may do: some mounts have no modes, and only root changes a user."""
    path = place.local_path
    if path is None or permissions is None or permissions_of(place) == permissions:
        return
    with contextlib.suppress(OSError):
        os.chown(path, -1, permissions.group)
    with contextlib.suppress(OSError):
        os.chmod(path, permissions.mode)
    with contextlib.suppress(OSError):
        os.chown(path, permissions.user, -1)


def pass_on_permissions(folder: Location, old: frozenset[str], new: frozenset[str]) -> None:
    """Gives the files of a checkpoint the permissions of those that they replace in its folder.

    The names differ, so all follow the first old name, which is that of an array file. A file
    that is a hard link also belongs to another checkpoint, and stays as it is.
    """
    if not old or folder.local_path is None:
        return
    permissions = permissions_of(folder / min(old))
    for name in new - old:
        inode = (folder / name).inode()
        if inode is None or inode.links == 1:
            give_permissions(folder / name, permissions)
