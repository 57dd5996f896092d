"""Compares one stored leaf with one leaf of a template."""

import sys
from typing import Any

import jax
import numpy as np

from jaxckpt.arrays.dtypes import can_cast, holds_numbers
from jaxckpt.arrays.kinds import describe, key_dtype, key_impl_of, number_like, takes_number
from jaxckpt.arrays.naming import summary
from jaxckpt.arrays.spec import ArraySpec
from jaxckpt.buffers import Array
from jaxckpt.devices.targets import Target, fits_jax, lacks_sharding, place_of, pmap_sharding
from jaxckpt.errors import UnsupportedError
from jaxckpt.restoring.options import Dtypes
from jaxckpt.tree.sketch import sketch
from jaxckpt.tree.strings import is_strings
from jaxckpt.wording import worded


class Difference(Exception):
    """One line of a `MismatchError`."""


class OtherDtype(Difference):
    """The leaf fits in all but its dtype."""


def without_template(saved: ArraySpec, replicated: bool) -> Target:
    if saved.kind == "scalar" and not replicated:
        return Target("scalar", saved.dtype)
    return (
        as_saved(saved, replicated)
        if saved.key_impl or replicated
        else Target("numpy", saved.dtype)
    )


def as_saved(saved: ArraySpec, replicated: bool) -> Target:
    """The kind of array that it was, where this process can make one."""
    if saved.kind == "scalar":
        return Target("scalar", saved.dtype)
    if saved.key_impl and key_dtype(saved.key_impl) is None:
        raise UnsupportedError(
            f"PRNG keys of the implementation {saved.key_impl!r} need a template."
        )
    copies = jax.local_device_count() if replicated else None
    if (saved.kind == "jax" or saved.key_impl or replicated) and fits_jax(saved.dtype):
        sharding = pmap_sharding(saved.shape) if replicated else None
        return Target("jax", saved.dtype, copies, saved.weak, saved.key_impl, sharding)
    is_torch = saved.kind == "torch" and "torch" in sys.modules and holds_numbers(saved.dtype)
    return Target("torch" if is_torch else "numpy", saved.dtype, copies=copies)


def like_template(
    saved: ArraySpec, template: Any, wanted: ArraySpec, replicated: bool, dtypes: Dtypes
) -> Target:
    """`wanted` describes `template`."""
    replicated = replicated and wanted.kind != "scalar"
    if replicated and not template.shape:
        raise Difference(f"template {summary(wanted)} has no device axis, but is replicated")
    shape = wanted.shape[1:] if replicated else wanted.shape
    same_dtype = saved.dtype == wanted.dtype
    # `io_callback` hands a typed key over as its data, and so that is what it saves.
    is_key_data = same_dtype and saved.key_impl is None
    if shape != saved.shape or (saved.key_impl != wanted.key_impl and not is_key_data):
        hint = _hint(saved, wanted, replicated)
        raise Difference(f"saved {summary(saved)}, template {summary(wanted)}{hint}")
    if not same_dtype and dtypes == "match":
        hint = cast_hint(saved.dtype, wanted.dtype)
        raise OtherDtype(f"saved {summary(saved)}, template {summary(wanted)}{hint}")
    dtype = saved.dtype if dtypes == "saved" else wanted.dtype
    if dtype != saved.dtype and not can_cast(saved.dtype, dtype):
        raise Difference(f"saved {summary(saved)} cannot be cast to the template's {dtype}")
    copies = wanted.shape[0] if replicated else None
    if wanted.kind != "jax":
        return Target(
            wanted.kind, dtype, copies, device=template.device if wanted.kind == "torch" else None
        )
    if not fits_jax(dtype):
        raise Difference(f"saved {summary(saved)}, which JAX cannot hold (is x64 off?)")
    sharding, device, layout = place_of(template)
    if (
        sharding is None
        and copies
        and copies == jax.local_device_count()
        and lacks_sharding(template)
    ):
        sharding = pmap_sharding(saved.shape)
    weak = (
        saved.weak if saved.kind == "jax" and same_dtype else wanted.weak and dtype == wanted.dtype
    )
    key_impl = key_impl_of(template.dtype) if wanted.key_impl else None
    return Target(
        "jax",
        dtype,
        copies,
        weak,
        key_impl,
        sharding,
        device,
        layout if dtype == wanted.dtype else None,
    )


def number_as_array(number: Any, wanted: ArraySpec, dtypes: Dtypes) -> Array:
    """A saved Python number in a template's dtype, as when step 0 meets a trained template."""
    if (values := number_like(number, wanted)) is not None:
        return values
    if dtypes == "template" and takes_number(wanted, number):
        return np.asarray(number)
    raise Difference(f"saved {sketch(number)}, template {summary(wanted)}")


def string_dtype(shape: tuple[int, ...], dtype: Any, template: Any, dtypes: Dtypes) -> Any:
    """What a stored array of `StringDType` gets."""
    saved = summary(ArraySpec(shape, dtype))
    if not is_strings(template):
        wanted = describe(template)
        shown = summary(wanted) if wanted else f"a {type(template).__name__}"
        raise Difference(f"saved {saved}, template {shown}")
    if shape != template.shape or (dtype != template.dtype and dtypes == "match"):
        raise Difference(
            f"saved {saved}, template {summary(ArraySpec(template.shape, template.dtype))}"
        )
    return dtype if dtypes == "saved" else template.dtype


def _hint(saved: ArraySpec, wanted: ArraySpec, replicated: bool) -> str:
    if replicated and saved.shape == wanted.shape:
        return " (replicated, so it needs a device axis more than was saved)"
    if not replicated and wanted.shape and saved.shape == wanted.shape[1:]:
        how = worded("pass replicated=...", runner="name it in the experiment's `replicated`")
        return f" (for a device axis, {how})"
    return ""


def cast_hint(saved: np.dtype[Any], wanted: np.dtype[Any]) -> str:
    """Advises a cast only if it keeps every value."""
    loses_digits = saved.kind in "iu" and wanted.kind in "fc" and saved.itemsize > 4
    if np.can_cast(saved, wanted) and not loses_digits:
        return worded(' (to cast, which loses nothing, pass dtypes="template")', runner="")
    return ""
