"""`resume` applies `skip` and `rename` once, though a requeued job passes them at every start."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.restoring.options import LoadOptions, Remedies
from jaxckpt.tree.patterns import Subtrees, root_of
from jaxckpt.tree.provenance import Provenance


def rules_in(options: LoadOptions) -> set[str]:
    """Returns a text for each pattern of `skip` and each rule of `rename`, to record in a save."""
    rules = {_skip_rule(pattern) for pattern in _patterns(options.skip)}
    if isinstance(options.rename, Mapping):
        rules |= {_rename_rule(old, new) for old, new in options.rename.items()}
    elif options.rename is not None:
        rules.add(_function_rule(options.rename))
    return rules


def left_to_apply(options: LoadOptions, checkpoint: Checkpoint, remedies: Remedies) -> LoadOptions:
    """Returns the options without the rules that a `resume` has applied before that checkpoint."""
    spent = spent_rules(options, checkpoint) if remedies.applies_once else set()
    return without_rules(options, spent)


def spent_rules(options: LoadOptions, checkpoint: Checkpoint) -> set[str]:
    rules = rules_in(options)
    if not rules:
        return rules
    return rules & Provenance.from_plain(checkpoint.provenance, checkpoint.location).applied


def without_rules(options: LoadOptions, spent: set[str]) -> LoadOptions:
    """Returns the options that are left to apply to a checkpoint that has had those rules."""
    if not spent:
        return options
    patterns = _patterns(options.skip)
    rename = options.rename
    if isinstance(rename, Mapping):
        rename = {old: new for old, new in rename.items() if _rename_rule(old, new) not in spent}
    elif rename is not None and _function_rule(rename) in spent:
        rename = None
    return dataclasses.replace(
        options,
        skip=[each for each in patterns if _skip_rule(each) not in spent],
        skip_if_absent=[each for each in patterns if _skip_rule(each) in spent],
        rename=rename or None,
    )


def skip_rules_covering(options: LoadOptions, names: Iterable[str]) -> set[str]:
    """Returns the rules of those patterns of `skip` that match any of the names."""
    patterns = _patterns(options.skip)
    subtrees = Subtrees("skip", patterns, root_of(options.only))
    subtrees.note_matches(names)
    return {_skip_rule(each) for each in patterns if each not in subtrees.unused}


def _patterns(skip: str | Iterable[str] | None) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip or ())


def _skip_rule(pattern: str) -> str:
    return f"skip {pattern.strip('/')}"


def _rename_rule(old: str, new: str) -> str:
    return f"rename {old.strip('/')} to {new.strip('/')}"


def _function_rule(function: Any) -> str:
    return f"rename by {getattr(function, '__qualname__', type(function).__qualname__)}"
