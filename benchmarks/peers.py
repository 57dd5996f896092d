"""Each way to checkpoint. A save returns once it is durable, and a restore ends on the devices."""

import contextlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import xxhash

import jaxckpt
from jaxckpt.buffers import MIB, allocate, as_bytes
from jaxckpt.storage.local import sync_tree
from jaxckpt.storage.write_race import WriteRace, goes_direct
from jaxckpt.threads import CORES

JAXCKPT = "jaxckpt"
ORBAX = "Orbax"


class Peer:
    """`like` gives the shardings. With `replicated`, the state has `pmap`'s device axis."""

    name = ""

    def __init__(self, folder: Path, replicated: bool = False):
        self.folder = folder
        self.replicated = replicated
        self.step = 0
        folder.mkdir(parents=True, exist_ok=True)

    def save(self, state):
        self.start_save(state)
        self.wait()

    def start_save(self, state):
        self.step += 1
        if self.replicated:
            state = jax.tree.map(lambda x: np.asarray(x.addressable_data(0))[0], state)
        self.write(state)

    def wait(self):
        sync_tree(str(self.folder))

    def restore(self, like):
        def place(values, template):
            if not self.replicated:
                return jax.device_put(values)
            row = np.asarray(values)[None]
            return jax.make_array_from_callback(template.shape, template.sharding, lambda _: row)

        return jax.tree.map(place, self.read(like), like)

    def writes_directly(self, size):
        """Whether its next save takes no fresh memory, not even for the page cache."""
        return False

    def close(self):
        pass


def _goes_direct(folder, size):
    return size >= WriteRace.SMALLEST and goes_direct(folder.stat().st_dev)


class Jaxckpt(Peer):
    name = JAXCKPT
    staging = "auto"
    reuse = True

    def __init__(self, folder, replicated=False, keep=None):
        super().__init__(folder)
        self.checkpointer = jaxckpt.Checkpointer(
            folder,
            replicated=replicated,
            keep=jaxckpt.Keep(last=keep),
            staging=self.staging,
            reuse=self.reuse,
        )
        self.wait, self.close = self.checkpointer.wait, self.checkpointer.close

    def start_save(self, state):
        self.step += 1
        self.checkpointer.save(self.step, state)

    def restore(self, like):
        return self.checkpointer.restore(like).state

    def writes_directly(self, size):
        return _goes_direct(self.folder, size)


class JaxckptOnDevice(Jaxckpt):
    name = 'jaxckpt, staging="device"'
    staging = "device"


class JaxckptWithoutReuse(Jaxckpt):
    name = "jaxckpt, reuse=False"
    reuse = False


class JaxckptFunctions(Peer):
    """A save that blocks, as those of safetensors, msgpack and dill do, needs no snapshot."""

    name = "jaxckpt.save"

    def save(self, state):
        self.step += 1
        jaxckpt.save(self.folder / str(self.step), state, replicated=self.replicated)

    def restore(self, like):
        return jaxckpt.load(self.folder / str(self.step), like, replicated=self.replicated)

    def writes_directly(self, size):
        return _goes_direct(self.folder, size)


class Orbax(Peer):
    name = ORBAX

    def __init__(self, folder, replicated=False, keep=None):
        import orbax.checkpoint as ocp

        super().__init__(folder, replicated)
        logging.getLogger("absl").setLevel(logging.ERROR)
        self.ocp = ocp
        options = ocp.CheckpointManagerOptions(max_to_keep=keep)
        self.manager = ocp.CheckpointManager(folder, options=options, **self.handlers())
        self.wait, self.close = self.manager.wait_until_finished, self.manager.close

    def handlers(self):
        return {}

    def write(self, state):
        self.manager.save(self.step, args=self.ocp.args.StandardSave(state))

    def read(self, like):
        return self.manager.restore(self.step, args=self.ocp.args.StandardRestore())

    def restore(self, like):
        if self.replicated:
            return super().restore(like)
        return self.manager.restore(self.step, args=self.ocp.args.StandardRestore(like))


class OrbaxUncompressed(Orbax):
    name = "Orbax, no compression"

    def handlers(self):
        return {"item_handlers": self.ocp.PyTreeCheckpointHandler(use_compression=False)}

    def write(self, state):
        self.manager.save(self.step, args=self.ocp.args.PyTreeSave(state))

    def read(self, like):
        return self.manager.restore(self.step, args=self.ocp.args.PyTreeRestore())

    def restore(self, like):
        if self.replicated:
            return Peer.restore(self, like)
        arguments = self.ocp.checkpoint_utils.construct_restore_args(like)
        return self.manager.restore(self.step, args=self.ocp.args.PyTreeRestore(like, arguments))


class OrbaxTuned(OrbaxUncompressed):
    name = "Orbax, no compression, copy on the device"

    def handlers(self):
        options = {"use_compression": False, "copy_device_arrays_for_async_transfer": True}
        return {"item_handlers": self.ocp.PyTreeCheckpointHandler(**options)}


class Safetensors(Peer):
    name = "safetensors"

    def write(self, state):
        import safetensors.numpy

        safetensors.numpy.save_file(jax.device_get(state), self.folder / "state")

    def read(self, like):
        import safetensors.numpy

        return safetensors.numpy.load_file(self.folder / "state")


class Msgpack(Peer):
    name = "Flax msgpack"

    def write(self, state):
        from flax import serialization

        (self.folder / "state").write_bytes(serialization.msgpack_serialize(jax.device_get(state)))

    def read(self, like):
        from flax import serialization

        return serialization.msgpack_restore((self.folder / "state").read_bytes())


class Dill(Peer):
    name = "dill"

    def write(self, state):
        import dill

        with (self.folder / "state").open("wb") as file:
            dill.dump(jax.device_get(state), file)

    def read(self, like):
        import dill

        with (self.folder / "state").open("rb") as file:
            return dill.load(file)


class BareLoop(Peer):
    """As many bytes from aligned memory, in four threads: no format, no snapshot, no checksums."""

    name = "bare loop, buffered"
    flags = 0
    threads, chunk = 4, 4 * MIB
    data = None

    def prepare(self, state):
        if BareLoop.data is None:
            parts = [as_bytes(np.asarray(leaf)) for leaf in jax.tree.leaves(state)]
            BareLoop.data = np.concatenate(parts, out=allocate(sum(part.size for part in parts)))

    def save(self, state):
        self.prepare(state)

        def write(descriptor, part):
            for start in range(0, part.size, self.chunk):
                os.write(descriptor, part[start : start + self.chunk])
            os.fsync(descriptor)

        self.in_threads(write, self.data, os.O_WRONLY | os.O_CREAT)

    def restore(self, like):
        def read(descriptor, part):
            for start in range(0, part.size, self.chunk):
                os.preadv(descriptor, [part[start : start + self.chunk]], start)

        self.result = allocate(self.data.size)
        self.in_threads(read, self.result, os.O_RDONLY)
        return vars(self).pop("result")

    def in_threads(self, work, data, flags):
        def run(number, part):
            with contextlib.ExitStack() as cleanup:
                descriptor = os.open(self.folder / str(number), flags | self.flags)
                cleanup.callback(os.close, descriptor)
                work(descriptor, part)

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(run, range(self.threads), np.split(data, self.threads)))


class BareDirectLoop(BareLoop):
    name = "bare loop, direct"
    flags = getattr(os, "O_DIRECT", 0)

    def writes_directly(self, size):
        return True


class CheckedLoop(BareLoop):
    """The work of a `Checkpointer` on each byte, with no format and no commit.

    It copies the state into a buffer that it reuses. Then it hashes each chunk, takes its minimum
    and maximum to find NaN and infinity, and writes it. Its restore checks nothing.
    """

    name = "bare loop with copy, hash and scan"
    chunk = MIB  # The fastest size, as a chunk then stays in the cache.

    def save(self, state):
        self.prepare(state)
        leaves = [as_bytes(np.asarray(leaf)) for leaf in jax.tree.leaves(state)]
        copies = np.split(self.data, np.cumsum([leaf.size for leaf in leaves[:-1]]))
        with ThreadPoolExecutor(min(CORES, self.threads)) as pool:
            list(pool.map(np.copyto, copies, leaves))

        def write(descriptor, part):
            for start in range(0, part.size, self.chunk):
                chunk = part[start : start + self.chunk]
                xxhash.xxh3_128().update(chunk)
                values = chunk.view(np.float32)
                assert np.isfinite([values.min(), values.max()]).all()
                os.write(descriptor, chunk)
            os.fsync(descriptor)

        self.in_threads(write, self.data, os.O_WRONLY | os.O_CREAT)


OURS = [Jaxckpt, JaxckptFunctions]
OTHERS = [Orbax, OrbaxUncompressed, Safetensors, Msgpack, Dill]
LIMITS = [BareLoop, BareDirectLoop]
