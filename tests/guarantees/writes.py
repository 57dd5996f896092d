"""Makes the writing of arrays to local files fail, wait or crawl."""

import errno
import os
import threading
import time
from unittest import mock

from jaxckpt import StorageError
from jaxckpt.storage.local import LocalLocation


class Writes:
    def __init__(self):
        self.is_spared = lambda: False
        self._failures = []
        self._secs = 0
        self._is_open = threading.Event()
        self.release()
        self.has_begun = threading.Event()
        self._real = LocalLocation.write_files
        self._patch = mock.patch.object(LocalLocation, "write_files", lambda *a: self._write(*a))

    def fail_next(self, count, code=errno.EIO):
        self._failures = [code] * count

    def stretch(self, secs):
        """Each write then takes this long, and makes progress all the while."""
        self._secs = secs

    def hold(self):
        self._is_open.clear()

    def release(self):
        self._is_open.set()

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *exception):
        self.release()
        self._patch.stop()

    def _write(self, folder, files, *options):
        if files[0].name.startswith("arrays-"):
            self.has_begun.set()
            self._is_open.wait(120)
            if self._failures and not self.is_spared():
                raise StorageError(f"Cannot write {folder}: {os.strerror(self._failures.pop())}.")
            for _ in range(round(self._secs * 10)):
                time.sleep(0.1)
                for _ in files[0].chunks:  # A storage may start them again.
                    pass
        self._real(folder, files, *options)
