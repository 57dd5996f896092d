"""From the host to the devices: builds one array from the boxes that are read for it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import jax_versions
from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_index, box_shape, whole
from jaxckpt.arrays.kinds import numpy_to_torch
from jaxckpt.arrays.lazy import LazyArray, Request
from jaxckpt.arrays.spec import ArrayKind
from jaxckpt.arrays.streaming import in_parts
from jaxckpt.buffers import Array
from jaxckpt.devices import collectives, internals, programs, shardings
from jaxckpt.devices.exchange import Detour, exchanged
from jaxckpt.devices.targets import Target


class Assembly:
    """Takes the values of its `requests` in any order, and sends them on as soon as it can."""

    __slots__ = ("_array", "_detour", "_held", "_put", "requests", "result", "target")

    def __init__(
        self, array: LazyArray, target: Target, detour: Detour | None, put: internals.UncommittedPut
    ) -> None:
        self._array, self.target, self._detour, self._put = array, target, detour, put
        self._held: dict[Any, Any] = {}
        self.result: Any = None
        sharding = target.sharding
        wanted = _wanted(sharding, array.shape, target.copies, detour) if sharding else (None,)
        self.requests: Sequence[Request] = [Request(array, box) for box in wanted]

    def slices(self, box: Box | None, values: Array) -> Iterator[tuple[Box | None, Array]]:
        """Divides the values of a request into what one call of `add` should send."""
        yield box, values

    def add(self, box: Box | None, values: Array) -> Any:
        """Returns the transfers that this started, which hold host memory until they end."""
        self._held[box] = values
        if len(self._held) == len(self.requests):
            self.result, self._held = self._from_host(self._held), {}
        return self.result

    @property
    def fan_out(self) -> int:
        """How many bytes go to this host's devices for each that is read."""
        if self._sharding is None:
            return self.target.copies or 1
        held = shardings.local_boxes(self._sharding, self.shape).values()
        if self.target.copies:
            return sum(stop - start for (start, stop), *_ in held)
        return len(held) // max(1, len(set(held)))

    @property
    def is_copied(self) -> bool:
        """Whether a program makes the result from another array of its size on the devices."""
        return self._detour is not None

    def discard(self) -> None:
        self.result, self._held = None, {}

    def finish(self) -> None:
        """With a detour or a layout this runs programs, so all hosts call it in the same order."""
        target, array = self.target, self.result if self.requests else self._from_host({})
        self.result = self._as_the_target_asks(array, target) if target.kind == "jax" else array

    def _as_the_target_asks(self, array: Any, target: Target) -> Any:
        if self._detour:
            array = exchanged(array, self._detour, target.sharding)
            if array.dtype != target.dtype:
                with programs.apart_from_the_callers():
                    array = programs.from_carrier(array, target.dtype)
                array = collectives.as_sharded(array, target.sharding)
        if target.layout is not None and jax_versions.layout_of(array) != target.layout:
            with programs.apart_from_the_callers():
                array = jax.device_put(array, jax_versions.Format(target.layout, target.sharding))
        if target.key_impl is not None:
            with programs.apart_from_the_callers(target.device):
                return jax.random.wrap_key_data(array, impl=target.key_impl)
        return internals.weakly_typed(array) if target.weak else array

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the array that is placed."""
        shape = self._detour.shape if self._detour else self._array.shape
        return (self.target.copies, *shape) if self.target.copies else shape

    @property
    def _sharding(self) -> Any:
        return self._detour.sharding if self._detour else self.target.sharding

    def _stored(self, at: Box) -> Box:
        """The part of the stored array that a shard of the placed one holds."""
        if self._detour:
            return self._detour.stored(at)
        return at[1:] if self.target.copies else at

    def _from_host(self, held: dict[Box | None, Array]) -> Any:
        target = self.target
        if target.sharding is not None:
            dtype = programs.carrier_of(target.dtype) if self._detour else target.dtype
            shard = functools.partial(self._shard, held, dtype)
            return jax.make_array_from_callback(self.shape, self._sharding, shard, dtype=dtype)
        values = held[None]
        if target.copies:
            values = np.repeat(values[None], target.copies, axis=0)
        return self._unsharded(values)

    def _unsharded(self, values: Array) -> Any:
        target = self.target
        if target.kind == "jax":
            return self._put(values, target.device)
        if target.kind == "torch":
            return numpy_to_torch(values).to(target.device or "cpu")
        return values[()] if target.kind == "scalar" else values

    def _shard(self, held: dict[Box | None, Array], dtype: np.dtype[Any], index: Any) -> Array:
        at = boxes.from_slices(index, self.shape)
        box = self._stored(at)
        if None in held:
            values = held[None][box_index(box)]
        elif (values := held.get(box)) is None:  # type: ignore[assignment]
            values = np.zeros(box_shape(box), self.target.dtype)  # It reaches into the padding.
            for part, read in held.items():
                boxes.copy_overlap(values, box, read, part or ())
        return _repeated(values.view(dtype) if self._detour else values, at)


class AssemblyInParts(Assembly):
    """For an array that is too large to hold on the host. It is put together on the devices."""

    __slots__ = ("_items_left", "_part_items")

    def __init__(
        self,
        array: LazyArray,
        target: Target,
        detour: Detour | None,
        put: internals.UncommittedPut,
        size: int,
    ) -> None:
        super().__init__(array, target, detour, put)
        self.requests = [part for request in self.requests for part in in_parts(request, size)]
        self._part_items = max(1, size // array.dtype.itemsize)
        self._items_left = sum(boxes.volume(box or whole(array.shape)) for _, box in self.requests)

    def slices(self, box: Box | None, values: Array) -> Iterator[tuple[Box | None, Array]]:
        """An array that cannot be read in parts, such as a Zarr array, is divided only here."""
        box = box or whole(self._array.shape)
        for part in boxes.split(box, self._part_items):
            yield part, values[box_index(part, box)]

    def add(self, box: Box | None, values: Array) -> Any:
        box, sent = box or whole(self._array.shape), []
        values = values.view(programs.carrier_of(values.dtype))
        devices = (
            shardings.local_boxes(self._sharding, self.shape)
            if self._sharding
            else {None: whole(self.shape)}
        )
        with programs.apart_from_the_callers(self.target.device):
            for device, at in devices.items():
                front, shard = at[: len(at) - len(box)], self._stored(at)
                if (common := boxes.overlap(shard, box)) is not None:
                    sent.append(
                        jax.device_put(
                            _repeated(values[box_index(common, box)], front + common), device
                        )
                    )
                    starts = [start for start, _ in boxes.relative(front + common, front + shard)]
                    if common == shard:
                        self._held[device] = sent[-1]
                    else:
                        so_far = self._blank(device, at)
                        self._held[device] = programs.pasted(so_far, sent[-1], starts)
            self._items_left -= values.size
            if not self._items_left:
                shards = [self._blank(device, at) for device, at in devices.items()]
                # Shard by shard: other hosts may not be taking this way, so no program spans them.
                if not self._detour and values.dtype != self.target.dtype:
                    shards = [programs.from_carrier(each, self.target.dtype) for each in shards]
                self.result = _joined(shards, self.shape, self._sharding)
        return sent

    @property
    def is_copied(self) -> bool:
        return super().is_copied or programs.carrier_of(self.target.dtype) != self.target.dtype

    def _blank(self, device: Any, at: Box) -> jax.Array:
        """The device's shard so far, which is no longer held here."""
        if device in self._held:
            return self._held.pop(device)  # type: ignore[no-any-return]
        return _zeros_on(device)(box_shape(at), programs.carrier_of(self.target.dtype))  # type: ignore[no-any-return]


@functools.cache
def _zeros_on(device: Any) -> Any:
    """`jnp.zeros(device=...)` would make every device's shard on the first one, and copy it."""
    if device is None:
        return jnp.zeros
    return jax.jit(
        jnp.zeros, static_argnums=(0, 1), out_shardings=jax_versions.on_one_device(device)
    )


def is_on_an_accelerator(kind: ArrayKind, sharding: Any, device: Any) -> bool:
    """If not, the memory that an array is read into becomes the result's."""
    return kind == "jax" and not shardings.is_host_memory(
        sharding or jax_versions.on_one_device(device or jax.local_devices()[0])
    )


@functools.lru_cache(maxsize=4096)
def _wanted(
    sharding: Any, shape: tuple[int, ...], copies: int | None, detour: Detour | None
) -> list[Box | None]:
    """The parts of a stored array that this host's devices need. None is all of it."""
    if copies or sharding.is_fully_replicated or 0 in shape:
        return [None]
    if detour:
        held = [*map(detour.stored, shardings.local_boxes(detour.sharding, detour.shape).values())]
    else:
        held = [*shardings.local_boxes(sharding, shape).values()]
    return list(filter(None, {boxes.overlap(box, whole(shape)): None for box in held}))


def _repeated(values: Array, at: Box) -> Array:
    """With the device axis in front, if that box has one."""
    if values.ndim == len(at):
        return values
    count = at[0][1] - at[0][0]
    return values[None] if count == 1 else np.repeat(values[None], count, axis=0)


def _joined(shards: list[jax.Array], shape: tuple[int, ...], sharding: Any) -> jax.Array:
    if sharding is None:
        return shards[0]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=shards[0].dtype)
