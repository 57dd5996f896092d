"""`resume` applies `skip` and `rename` once, though a requeued job passes them at every start."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.restoring import rename_functions
from jaxckpt.restoring.options import LoadOptions, Remedies
from jaxckpt.text import listing
from jaxckpt.tree.patterns import Subtrees, root_of
from jaxckpt.tree.provenance import Provenance


class Rules(NamedTuple):
    """The patterns of `skip` and the rules of `rename` of one restore, as a save records them."""

    given: set[str]
    spent: set[str]
    """Those of `given` that a `resume` had applied before the checkpoint was saved."""


def rules_in(options: LoadOptions, like: Any) -> set[str]:
    """Returns the rules to record for a run that starts from that template, with no checkpoint."""
    rules = _named_rules(options)
    if callable(options.rename):
        names = rename_functions.names_in(like, root_of(options.only))
        rules.add(rename_functions.rule_for(options.rename, names))
    return rules


def rules_for(checkpoint: Checkpoint, like: Any, options: LoadOptions, remedies: Remedies) -> Rules:
    """Returns the rules of a restore. Only `resume` has any, as others apply them every time."""
    if not (remedies.applies_once and (options.skip or options.rename)):
        return Rules(set(), set())
    saved = Provenance.from_plain(checkpoint.provenance, checkpoint.location)
    given = _named_rules(options)
    spent = given & saved.applied
    if callable(options.rename):
        stored = rename_functions.names_in(checkpoint.tree)
        on_record = rename_functions.recognise(options.rename, stored, saved, checkpoint.location)
        names = rename_functions.names_in(like, root_of(options.only))
        names |= stored if on_record is None else on_record
        rule = rename_functions.rule_for(options.rename, names)
        given.add(rule)
        if on_record is not None:
            spent.add(rule)
    return Rules(given, spent)


def left_to_apply(options: LoadOptions, checkpoint: Checkpoint, remedies: Remedies) -> LoadOptions:
    """Returns the options without the rules that a `resume` has applied before that checkpoint."""
    return without_rules(options, rules_for(checkpoint, None, options, remedies).spent)


def without_rules(options: LoadOptions, spent: set[str]) -> LoadOptions:
    """Returns the options that are left to apply to a checkpoint that has had those rules."""
    if not spent:
        return options
    patterns = _patterns(options.skip)
    rename = options.rename
    if isinstance(rename, Mapping):
        rename = {old: new for old, new in rename.items() if _rename_rule(old, new) not in spent}
    elif any(map(_is_function_rule, spent)):
        rename = None
    return dataclasses.replace(
        options,
        skip=[each for each in patterns if _skip_rule(each) not in spent],
        skip_if_absent=[each for each in patterns if _skip_rule(each) in spent],
        rename=rename or None,
    )


def listed(rules: set[str]) -> str:
    """Returns the rules for a message."""
    return listing(sorted("rename by function" if _is_function_rule(e) else e for e in rules))


def skip_rules_covering(options: LoadOptions, names: Iterable[str]) -> set[str]:
    """Returns the rules of those patterns of `skip` that match any of the names."""
    patterns = _patterns(options.skip)
    subtrees = Subtrees("skip", patterns, root_of(options.only))
    subtrees.note_matches(names)
    return {_skip_rule(each) for each in patterns if each not in subtrees.unused}


def _named_rules(options: LoadOptions) -> set[str]:
    rules = {_skip_rule(pattern) for pattern in _patterns(options.skip)}
    if isinstance(options.rename, Mapping):
        rules |= {_rename_rule(old, new) for old, new in options.rename.items()}
    return rules


def _patterns(skip: str | Iterable[str] | None) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip or ())


def _skip_rule(pattern: str) -> str:
    return f"skip {pattern.strip('/')}"


def _rename_rule(old: str, new: str) -> str:
    return f"rename {old.strip('/')} to {new.strip('/')}"


def _is_function_rule(rule: str) -> bool:
    return rule.startswith(rename_functions.RULE_START)
