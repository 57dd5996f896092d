"""Reads a configuration file over an experiment's defaults, and compares two runs' settings."""

import difflib
import json
import logging
import operator
import re
import sys
import types
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from absl.app import UsageError
from ml_collections import ConfigDict

from jaxckpt.redaction import redact
from jaxckpt.runner.fields import leaves
from jaxckpt.runner.flagfiles import read_text
from jaxckpt.runner.json_files import parse_json
from jaxckpt.runner.yaml_files import LineError, Unquoted, parse_yaml
from jaxckpt.trackers.values import to_json


def apply_config_file(config: ConfigDict, argument: str) -> list[str]:
    """Changes the fields that the file names, and returns their dotted names.

    `argument` is `FILE`, or `FILE.py:ARGUMENT`.
    """
    found = re.fullmatch(r"(.*?\.py):(.*)", argument, re.DOTALL)
    name, *arguments = found.groups() if found else (argument,)
    path = Path(name).expanduser()
    text = read_text(path)
    try:
        given = _parse(path, text, arguments, config)
    except UsageError:
        raise
    except LineError as error:
        raise UsageError(f"{path}, line {error.line}: {error}") from error
    except Exception as error:  # the user's own code can raise anything
        raise UsageError(f"cannot read {path}: {type(error).__name__}: {error}") from error
    if not isinstance(given, Mapping | ConfigDict):
        raise UsageError(f"{path} must give names with their values, not {type(given).__name__}")
    return _merge(config, given, path, "")


def check_field(config: ConfigDict, name: str, where: object) -> None:
    """Refuses a dotted name that is not in `config`, and suggests one that is."""
    known = leaves(config)
    plain = name.partition("[")[0]
    if isinstance(known.get(name), list):
        raise UsageError(
            f"{where}: a flag cannot set a whole list. Set it in a --config file, or set one "
            f"item, as in --config.{name}[0]=..."
        )
    if not any(f"{field}.".startswith(f"{plain}.") for field in known):
        raise _unknown_field(name, list(known), where)


def plain_settings(config: ConfigDict, /, **more: Any) -> dict[str, Any]:
    """Returns the settings as plain values, with their secrets redacted."""
    return dict(redact(plain_value({"config": config.to_dict(), **more})))


def plain_value(value: Any) -> Any:
    """Returns a form that JSON holds, and that is the same in every process."""
    return json.loads(re.sub(r" at 0x[0-9a-f]+>", ">", to_json(value)))


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """One line for each setting that differs, such as `config.width: 32 -> 64`."""
    old, new = ({name: json.dumps(v) for name, v in leaves(s).items()} for s in (saved, current))
    return [
        f"{name}: {old.get(name, '(not set)')} -> {new.get(name, '(not set)')}"
        for name in sorted(old | new)
        if old.get(name) != new.get(name)
    ]


def _parse(path: Path, text: str, arguments: list[str], config: ConfigDict) -> Any:
    match path.suffix.lower():
        case ".py":
            module = sys.modules["jaxckpt_config"] = types.ModuleType("jaxckpt_config")
            module.__file__ = str(path)
            exec(compile(text, path, "exec"), vars(module))
            if not hasattr(module, "get_config"):
                raise UsageError(f"{path} must define get_config()")
            return module.get_config(*arguments)
        case ".json":
            return parse_json(text)
        case ".yaml" | ".yml":
            return _as_meant(parse_yaml(text), config, "") or {}
    raise UsageError(f"--config takes a .py, .json or .yaml file, not {path}")


def _as_meant(value: Any, default: Any, name: str, *, in_list: bool = False) -> Any:
    """Replaces each `Unquoted` in a YAML file's value with what it means for its field."""
    if isinstance(value, Unquoted):
        return value.meaning(default, name, in_list=in_list)
    if isinstance(value, dict):
        defaults = default if isinstance(default, Mapping | ConfigDict) else {}
        prefix = f"{name}." if name else ""
        return {
            key: _as_meant(each, defaults.get(key), f"{prefix}{key}") for key, each in value.items()
        }
    if isinstance(value, list):
        items = default if isinstance(default, list | tuple) else ()
        return [
            _as_meant(each, _default_item(items, at, len(value)), f"{name}[{at}]", in_list=True)
            for at, each in enumerate(value)
        ]
    return value


def _merge(config: ConfigDict, given: Any, path: Path, prefix: str) -> list[str]:
    names = []
    # Where the experiment names no defaults, the file is free to name any fields.
    takes_any = len(config) == 0
    for key, value in given.items():
        name = f"{prefix}{key}"
        if not isinstance(key, str) or not (takes_any or key in config):
            raise _unknown_field(name, [prefix + known for known in config], path)
        default = config.get(key)
        try:
            if isinstance(default, ConfigDict) and isinstance(value, Mapping | ConfigDict):
                names += _merge(default, value, path, f"{name}.")
                continue
            names.append(name)
            converted = typed_like(default, value, path, name)
            config[key] = converted
            if isinstance(given, ConfigDict) and converted is value:
                # A field that the file computes from another then follows an override of it.
                config[key] = given.get_ref(key)
        except (TypeError, ValueError, OverflowError) as error:
            wanted = "a group of fields" if isinstance(default, ConfigDict) else type(default)
            wanted = getattr(wanted, "__name__", wanted)
            shown = redact(value, name)
            raise UsageError(f"{path}: {name} must be {wanted}, not {shown!r}") from error
    return names


def typed_like(default: Any, value: Any, path: Path | str, name: str) -> Any:
    """JSON and YAML have no tuples, and do not tell an int from a float as the program does."""
    if isinstance(default, list | tuple | None) and type(value) in (list, tuple):
        items = [
            _item_like(_default_item(default or (), at, len(value)), item, path, f"{name}[{at}]")
            for at, item in enumerate(value)
        ]
        kind = tuple if isinstance(default, tuple) else type(value)
        return (
            value if kind is type(value) and all(map(operator.is_, items, value)) else kind(items)
        )
    if type(default) is float and type(value) in (str, int):
        return float(value)
    if type(default) is int and type(value) in (str, float) and float(value).is_integer():
        return int(Decimal(value))
    if type(default) is bool and type(value) is str:
        raise ValueError
    # ConfigDict itself would let these through.
    is_blank = value is None and isinstance(default, int | float | str)
    if is_blank or isinstance(default, ConfigDict) or (type(default), type(value)) == (int, bool):
        raise TypeError
    return value


def _default_item(defaults: Sequence[Any], at: int, length: int) -> Any:
    """The item at that place, or any if all are of one kind. None if the defaults do not tell."""
    if len(defaults) == length:
        return defaults[at]
    kinds = set(map(type, defaults))
    return defaults[0] if len(kinds) == 1 else 0.0 if kinds == {int, float} else None


def _item_like(default: Any, item: Any, path: Path | str, name: str) -> Any:
    """An item of another type stays, as a list may mix them: `[64, "pool", None]`."""
    if isinstance(default, Mapping | ConfigDict) and type(item) is dict:
        fields = {k: _item_like(default.get(k), v, path, f"{name}.{k}") for k, v in item.items()}
        return item if all(map(operator.is_, fields.values(), item.values())) else fields
    try:
        converted = typed_like(default, item, path, name)
        return float(converted) if type(default) is int and type(converted) is str else converted
    except ValueError:
        logging.getLogger("jaxckpt").warning(
            "%s: %s is the text %r, where the default has %r.",
            *(path, name, redact(item, name), default),
        )
    except (TypeError, OverflowError):
        pass
    return item


def _unknown_field(name: str, known: list[str], where: object) -> UsageError:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(known) or 'no fields'}"
    return UsageError(f"{where}: the configuration has no field {name}; {hint}")
