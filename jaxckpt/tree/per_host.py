"""The marker for state that differs between hosts."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import jax

Value = TypeVar("Value")
OnResize: TypeAlias = Literal["first", "reset"] | Callable[[list[Any]], Any] | None


def check_on_resize(on_resize: object) -> None:
    is_named = isinstance(on_resize, str) and on_resize in ("first", "reset")
    if not (on_resize is None or is_named or callable(on_resize)):
        raise ValueError(
            f'on_resize must be None, "first", "reset" or a function, not {on_resize!r}.'
        )


class PerHost(Generic[Value]):
    """Marks a part of the state as each host's own, with its own rule for a resize.

    A `Checkpointer` finds values that differ between hosts without this marker. Use it to give one
    value its own `on_resize`, to store values of any size, or to load the values of all hosts:
    without a template it loads as their list. It is saved as it is, also inside a `replicated`
    subtree.

    Args:
        value: This host's value, which `.value` gives back.
        on_resize: What to restore when the number of hosts has changed. None raises
            `MismatchError`; "first" takes host 0's saved value; "reset" keeps the template's value;
            a function gets the list of all saved values and returns this host's. For an iterator,
            those are its states.

    Raises:
        ValueError: `on_resize` is none of those.

    Example:
        >>> import jaxckpt
        >>> jaxckpt.save("positions", {"row": jaxckpt.PerHost(40)})
        >>> jaxckpt.load("positions", {"row": jaxckpt.PerHost(0)})["row"].value
        40
    """

    __slots__ = ("on_resize", "value")

    def __init__(self, value: Value, on_resize: OnResize = None) -> None:
        check_on_resize(on_resize)
        self.value = value
        self.on_resize = on_resize

    def __repr__(self) -> str:
        return f"PerHost({self.value!r})"


def _flatten(marked: PerHost[Any]) -> tuple[list[tuple[Any, Any]], OnResize]:
    return [(jax.tree_util.GetAttrKey("value"), marked.value)], marked.on_resize


def _unflatten(on_resize: OnResize, values: Iterable[Any]) -> PerHost[Any]:
    return PerHost(next(iter(values)), on_resize)


jax.tree_util.register_pytree_with_keys(PerHost, _flatten, _unflatten)
