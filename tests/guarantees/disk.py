"""Watches the local back end's system calls, and tells what a crash at each could leave behind.

An image is a folder as a value: a sorted tuple of (name, bytes or image).
"""

import contextlib
import errno
import itertools
import os
import stat
import threading
from unittest import mock

from jaxckpt.storage import direct_io, local

CHANGES = ("open", "write", "fsync", "mkdir", "link", "replace", "unlink", "rmdir")
LOOKS = ("stat", "fstat", "scandir", "preadv")


@contextlib.contextmanager
def intercepted(around, calls=CHANGES, one_at_a_time=True):
    """Sends the back end's calls through `around(name, arguments, call)`."""
    lock = threading.Lock() if one_at_a_time else contextlib.nullcontext()

    class Os:
        def __getattr__(self, name):
            real = getattr(os, name)
            if name not in calls:
                return real

            def call(*arguments):
                with lock:
                    return around(name, arguments, lambda: real(*arguments))

            return call

    with mock.patch.object(local, "os", Os()), mock.patch.object(direct_io, "os", Os()):
        yield


@contextlib.contextmanager
def failing_at(number, code=errno.EIO):
    """Makes the call with this number fail. Yields a list, which then holds that call's name."""
    numbers, failed = itertools.count(), []

    def around(name, arguments, call):
        if next(numbers) == number:
            failed.append(name)
            raise OSError(code, os.strerror(code))
        return call()

    with intercepted(around, CHANGES + LOOKS):
        yield failed


@contextlib.contextmanager
def cutting_in(number, rival):
    """Runs `rival()` just before the call with this number. Yields a list for its result."""
    numbers, results = itertools.count(), []

    def around(name, arguments, call):
        if next(numbers) == number:
            results.append(rival())
        return call()

    with intercepted(around, CHANGES + LOOKS, one_at_a_time=False):
        yield results


def image_of(folder):
    return tuple(
        (path.name, image_of(path) if path.is_dir() else path.read_bytes())
        for path in sorted(folder.iterdir())
    )


def lay_out(image, folder):
    folder.mkdir()
    for name, content in image:
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            lay_out(content, folder / name)
    return folder


class Recording:
    """All that `root` could hold after a crash during the `with` block, or right after it.

    A kill leaves what the calls so far have done. A power cut leaves a file's content as of its
    last sync, and any mix of the changes to a folder's names since that folder's last sync.
    """

    def __init__(self, root):
        self.kills, self.power_cuts, self.power_cuts_afterwards = {}, {}, {}
        self._root = root
        self._held = {}
        self._calls = 0

    def __enter__(self):
        self._synced = self._scan()
        self._interception = intercepted(self._around)
        self._interception.__enter__()
        self._note("the start")
        return self

    def __exit__(self, *exception):
        self._interception.__exit__(*exception)
        self.power_cuts_afterwards = dict.fromkeys(self._power_cuts(self._scan()), "the end")
        for descriptor in self._held.values():
            os.close(descriptor)

    def _around(self, name, arguments, call):
        result = call()
        self._calls += 1
        if name == "fsync":
            node = os.fstat(arguments[0]).st_ino
            if node in (now := self._scan()):
                self._synced[node] = now[node]
        if name != "open" or arguments[1] & os.O_CREAT:
            self._note(f"call {self._calls}, {name}({arguments[0]})")
        return result

    def _note(self, moment):
        self.kills.setdefault(image_of(self._root), moment)
        for image in self._power_cuts(self._scan()):
            self.power_cuts.setdefault(image, moment)

    def _scan(self):
        """Each inode's content: bytes, or for a folder the inode and kind of each name."""
        nodes = {}

        def visit(path):
            status = path.stat()
            node, is_folder = status.st_ino, stat.S_ISDIR(status.st_mode)
            if node not in self._held:  # While it is open, no new file gets its number.
                self._held[node] = os.open(path, os.O_RDONLY)
            if is_folder:
                nodes[node] = {each.name: visit(each) for each in path.iterdir()}
            else:
                nodes[node] = path.read_bytes()
            return node, is_folder

        self._top = visit(self._root)
        return nodes

    def _power_cuts(self, now):
        unsynced = [
            (node, name)
            for node, names in now.items()
            if isinstance(names, dict)
            for name in sorted({*names, *self._synced.get(node, {})})
            if names.get(name) != self._synced.get(node, {}).get(name)
        ]

        def image(node, is_folder, survivors):
            if not is_folder:
                return self._synced.get(node, b"")
            names = dict(self._synced.get(node, {}))
            names |= {name: now[node].get(name) for at, name in survivors if at == node}
            return tuple(
                (name, image(*names[name], survivors)) for name in sorted(names) if names[name]
            )

        # Of many changes, every pair is enough to show one that overtakes another.
        counts = {0, 1, 2, max(0, len(unsynced) - 1), len(unsynced)}
        for count in sorted(counts):
            for survivors in itertools.combinations(unsynced, count):
                yield image(*self._top, survivors)
