"""Opens one of our own checkpoints, of any version: a folder, or one file."""

import contextlib
import functools

from jaxckpt.arrays.lazy import LazyArray, Request, read
from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.format import names, values
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.contents import decode_contents, decode_scopes, index_sources
from jaxckpt.format.leaves import stored_leaves
from jaxckpt.format.manifest import Manifest, read_manifest
from jaxckpt.format.one_file import OneFileData, open_data
from jaxckpt.format.payload import Payload
from jaxckpt.format.version_1 import decode_version_1
from jaxckpt.storage import Location
from jaxckpt.threads import run_all


class NativeCheckpoint(Checkpoint):
    """An open checkpoint in our own format. `data` is given if it is one file."""

    def __init__(
        self, location: Location, manifest: Manifest, data: OneFileData | None = None
    ) -> None:
        has_changed = functools.partial(_has_changed, location, manifest.token, data is not None)
        payload_of = functools.partial(
            Payload, location, manifest.token, has_changed=has_changed, one_file=data
        )
        self._manifest_file = location if data else location / names.MANIFEST
        with values.decoding(self._manifest_file):
            if manifest.version == 1:
                contents = decode_version_1(manifest, payload_of)
            else:
                contents = decode_contents(manifest, payload_of(index_sources(manifest)))
            scopes = decode_scopes(manifest, contents)
        self.payload, tree, object_arrays, self._objects = contents
        super().__init__(location, "jaxckpt", tree, manifest.step)
        self.scopes = scopes
        self.saved_at = manifest.saved_at
        self.metrics = manifest.metrics
        self.metadata = manifest.metadata
        self.provenance = manifest.provenance
        self.best = manifest.best
        self.identity = manifest.token
        self.hosts = manifest.hosts
        self.is_keyed = manifest.is_keyed
        self.object_arrays = object_arrays
        self.has_pickle = self._objects is not None
        self._has_changed = has_changed

    def telltale_files(self) -> list[Location]:
        return [self._manifest_file]

    def was_replaced(self) -> bool:
        return self._has_changed()  # New metrics change the manifest too.

    def pickled(self) -> bytes | None:
        return None if self._objects is None else self.payload.read_head(self._objects)

    def verify_rest(self) -> None:
        files = {file for index in self.payload.indexes(self.payload.hosts) for file in index.files}
        files |= {self._objects} if self._objects else set()
        run_all(
            lambda file: len(self.payload.read_head(file)),
            sorted(files),
            self.location.requests_at_once,
        )
        for _ in read([Request(array) for array in self.arrays_outside_the_tree()]):
            pass

    def arrays_outside_the_tree(self) -> list[LazyArray]:
        """Those in pickled objects, and the other hosts' or replicas' values of a leaf."""
        others = stored_leaves([scope.values for scope in self.scopes])
        arrays = [leaf.value for leaf in others if isinstance(leaf.value, LazyArray)]
        return [*self.object_arrays, *arrays]

    def close(self) -> None:
        self.payload.close()


def open_one_file(location: Location) -> NativeCheckpoint | None:
    """None if the file is not one of ours."""
    if (opened := open_data(location)) is None:
        return None
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(opened[1])
        checkpoint = NativeCheckpoint(location, *opened)
        cleanup.pop_all()
    return checkpoint


def _has_changed(location: Location, token: str, is_one_file: bool) -> bool:
    try:
        if not is_one_file:
            return read_manifest(location).token != token
        if (again := open_data(location)) is None:
            return False
        again[1].close()
        return again[0].token != token
    except NotFoundError:
        return True
    except CorruptError:
        return False
