"""Imports obstore so that it also works in a forked child.

Its requests run on threads that it starts once, and that a fork leaves behind: in the child, each
would hang. Nothing can start them again, so the child loads another copy of the library.
"""

import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from typing import Any

from jaxckpt.errors import StorageError

_LIBRARY = "obstore._obstore"


class _Importer:
    def __init__(self) -> None:
        self._file: str | None = None
        self._lock = threading.Lock()
        self._is_inherited = False

    def note_fork(self) -> None:
        self._lock = threading.Lock()
        self._is_inherited |= _LIBRARY in sys.modules

    def __call__(self) -> Any:
        with self._lock:
            if self._is_inherited:
                self._load_a_copy()
                self._is_inherited = False
            return importlib.import_module("obstore")

    def _load_a_copy(self) -> None:
        self._file = self._file or str(sys.modules[_LIBRARY].__file__)
        try:
            with tempfile.TemporaryDirectory(prefix="jaxckpt-") as folder:
                # The process's id is in the name, as a path that was loaded before is not again.
                copy = shutil.copy(self._file, os.path.join(folder, f"{os.getpid()}.so"))
                spec = importlib.util.spec_from_file_location(_LIBRARY, copy)
                assert spec is not None and spec.loader is not None
                for name in [name for name in sys.modules if name.split(".")[0] == "obstore"]:
                    del sys.modules[name]
                library = sys.modules[_LIBRARY] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(library)
        except (OSError, ImportError) as error:
            raise StorageError(
                f"This process was forked from one that used a bucket, and cannot: {error}. "
                'Start it with the method "spawn".'
            ) from error


import_obstore = _Importer()
os.register_at_fork(after_in_child=import_obstore.note_fork)
