"""Imports the packages that only an extra installs."""

import importlib
from typing import Any

from jaxckpt.errors import UnsupportedError


class MissingExtraError(UnsupportedError, ImportError):
    pass


def missing(package: str, extra: str) -> str:
    return f"{package} is not installed. It comes with the extra jaxckpt[{extra}]."


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(missing((error.name or module).split(".")[0], extra)) from error
