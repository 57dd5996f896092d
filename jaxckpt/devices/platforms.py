"""All that differs between CPU devices, GPUs and TPUs. A save or restore asks only here.

The figures come from the sources of JAX and XLA, and have not been measured on an accelerator.
"""

from typing import Any, NamedTuple

from jaxckpt.buffers import MIB


class Platform(NamedTuple):
    """How values travel between the host and one kind of device."""

    is_host_memory: bool
    """The devices' memory is the host's own, so NumPy can look at an array where it lies."""
    pinned_window: int | None
    """How much pinned memory a save may take for each device. None means that it pins none."""
    most_in_flight: int = 2048 * MIB
    """How many bytes a restore may have on their way to all of a host's devices."""

    @property
    def has_window(self) -> bool:
        return self.pinned_window is not None


CPU = Platform(is_host_memory=True, pinned_window=None)

# A copy into pinned memory runs at the link's full speed, and NumPy reads it in place. But each
# GPU's pinned pool doubles as it grows and never shrinks, so the state passes through a window.
GPU = Platform(is_host_memory=False, pinned_window=512 * MIB)

# Pinned memory keeps the TPU's tiled layout, so NumPy would need a second copy of it. The runtime
# maps 4 GiB of host memory for transfers (TPU_PREMAPPED_BUFFER_SIZE), of which we take half.
TPU = Platform(is_host_memory=False, pinned_window=None)

BY_NAME = {"cpu": CPU, "gpu": GPU, "cuda": GPU, "rocm": GPU, "tpu": TPU}
"""By `Device.platform`."""


def platform_of(device: Any) -> Platform:
    """An unknown device is treated like a TPU, whose way needs only JAX's plainest calls."""
    return BY_NAME.get(device.platform, TPU)


def is_copy_of(array: Any, values: Any) -> bool:
    """Tells whether `np.asarray` copied that one-device array, or only views its buffer.

    NumPy's `owndata` does not tell, as later JAX hands its copies over in a capsule.
    """
    if array.device.platform == "cpu":
        return bool(values.ctypes.data != array.unsafe_buffer_pointer())
    return bool(array.sharding.memory_kind == "device" or values.flags.owndata)
