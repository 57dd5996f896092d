"""Copies of classes and functions that another program cannot import.

Stored pickles name `remake_struct` and `set_members` in this module, so those names must stay.
"""

import dataclasses
import inspect
import secrets
import types
import weakref
from typing import Any

import cloudpickle

_GENERATED = frozenset(
    {
        "__init__",
        "__eq__",
        "__hash__",
        "__repr__",
        "__setattr__",
        "__delattr__",
        "__replace__",
        "replace",
    }
)
_structs: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


class CopyingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """dill cannot copy a Flax module's class, and cloudpickle can.

    It makes a class empty and fills it later, though. That registers a Flax dataclass as a pytree
    without its fields, so those are made anew here.
    """

    def reducer_override(self, item: Any) -> Any:
        is_struct = isinstance(item, type) and "_flax_dataclass" in vars(item)
        if not is_struct or not (item.__module__ == "__main__" or "<locals>" in item.__qualname__):
            return super().reducer_override(item)
        token = _tokens.setdefault(item, secrets.token_hex(8))
        _structs[token] = item
        own = inspect.get_annotations(item)
        fields = {
            field.name: _arguments(field) for field in dataclasses.fields(item) if field.name in own
        }
        members = {
            name: member
            for name, member in vars(item).items()
            if name not in fields
            and name not in _GENERATED
            and (
                not name.startswith("_")
                or isinstance(member, types.FunctionType | property | classmethod | staticmethod)
            )
        }
        arguments = (token, item.__name__, item.__bases__, fields)
        return remake_struct, arguments, members, None, None, set_members


def remake_struct(token: str, name: str, bases: tuple[type, ...], fields: dict[str, Any]) -> type:
    from flax import struct

    if (known := _structs.get(token)) is not None:
        return known
    body = {each: dataclasses.field(**arguments) for each, arguments in fields.items()}
    body |= {"__annotations__": dict.fromkeys(fields, Any), "__module__": "__main__"}
    made: type = struct.dataclass(
        types.new_class(name, bases, exec_body=lambda space: space.update(body))
    )
    _structs[token] = made
    return made


def set_members(struct: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        if name not in vars(struct):
            setattr(struct, name, member)


def _arguments(field: dataclasses.Field[Any]) -> dict[str, Any]:
    arguments = {
        "default": field.default,
        "default_factory": field.default_factory,
        "kw_only": field.kw_only,
        "metadata": dict(field.metadata),
    }
    return {name: value for name, value in arguments.items() if value is not dataclasses.MISSING}
