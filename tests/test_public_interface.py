"""Pins the public names. A line of public_interface.txt may be added or extended, never dropped."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

MODULES = [
    "",
    ".gan",
    ".runner",
    ".trackers",
    ".compat.byol",
    ".compat.stylegan2",
    ".compat.bundle",
]


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"<absl[^>]*>", "FLAGS", str(inspect.Signature(plain)))


def describe(name, member):
    if not inspect.isclass(member):
        yield name + signature_of(member)
    elif issubclass(member, BaseException):
        yield f"{name} < {member.__base__.__name__}"
    else:
        yield name + signature_of(member)
        fields = (
            {each.name for each in dataclasses.fields(member)}
            if dataclasses.is_dataclass(member)
            else set()
        )
        for attribute, value in inspect.getmembers(member):
            if not attribute.startswith("_") and attribute not in fields:
                yield f"{name}.{attribute}{signature_of(value) if inspect.isroutine(value) else ''}"


def public_interface():
    for module in (importlib.import_module("jaxckpt" + suffix) for suffix in MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_names_and_signatures_are_as_pinned():
    pinned = Path(__file__).with_name("public_interface.txt").read_text().splitlines()
    assert list(public_interface()) == pinned
