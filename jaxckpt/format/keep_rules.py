"""What a checkpoint records of its run's retention rules, and how the manifest stores that."""

import dataclasses
from typing import Any, NamedTuple

from jaxckpt.format import values
from jaxckpt.format.values import count, expect
from jaxckpt.policy import INHERIT, Keep, Lasting, best_rule, lasting_rules, left_unset

MEMBERS = ("keep", "retention", "converted")
"""The manifest's members that this module reads and writes."""


class RunRules(NamedTuple):
    """Which steps a run keeps, as of one checkpoint. The defaults mean that nothing is recorded."""

    keep: Keep = Keep(last=INHERIT)
    """The rules in force. Formats 1 and 2 did not record `last`, so there it is "inherit"."""
    ended: tuple[Lasting, ...] = ()
    """Earlier jobs' rules, which still keep the steps that were saved under them."""
    unruled_until: int = -1
    """The steps up to this one were saved under unknown rules. They stay until a job gives some."""
    other_model_until: int = -1
    """The steps up to this one are another model's, and stay."""
    is_converted: bool = False
    """This checkpoint was converted into the run, and stays."""


NO_RULES = RunRules()


def encode(rules: RunRules, step: int | None, version: int) -> dict[str, Any]:
    """Returns the members of a manifest. One of an earlier version may be given new metrics."""
    members: dict[str, Any] = {}
    if version >= 2:
        lasting = lasting_rules(rules.keep, step or 0, rules.ended)
        members["keep"] = [[values.encode(dict(rule)), until] for rule, until in lasting]
    if rules.keep.last != INHERIT:
        members["retention"] = {
            "keep": values.encode(_arguments_of(rules.keep)),
            "unruled_until": rules.unruled_until,
            "other_model_until": rules.other_model_until,
        }
    if rules.is_converted:
        members["converted"] = True
    return members


def decode(document: dict[str, Any]) -> RunRules:
    """Reads a manifest of any version. It raises as `values.decoding` expects for a bad rule."""
    lasting = _lasting_rules_in(document)
    if "retention" in document:
        record = document["retention"]
        rules = RunRules(
            Keep(**values.decode(record["keep"])),
            unruled_until=expect(int, record["unruled_until"]),
            other_model_until=expect(int, record["other_model_until"]),
        )
    else:
        # The rules that were in force are those under which this very step was saved.
        in_force = [rule for rule, until in lasting if until == document["step"]]
        arguments = {name: value for rule in in_force for name, value in rule.items()}
        rules = RunRules(dataclasses.replace(Keep(**arguments), last=INHERIT))
    return rules._replace(
        ended=left_unset(rules.keep, lasting), is_converted=document.get("converted") is True
    )


def _arguments_of(keep: Keep) -> dict[str, Any]:
    """Returns plain Python values, as the caller's numbers may be NumPy's."""
    arguments: dict[str, Any] = {"last": None if keep.last is None else int(keep.last)}
    for rule, _ in lasting_rules(keep, 0):
        arguments.update(rule)
    best = best_rule(keep)
    if best:
        arguments.update(best._asdict())
    return arguments


def _lasting_rules_in(document: dict[str, Any]) -> list[Lasting]:
    if "keep" in document:
        rules = [(values.decode(rule), until) for rule, until in expect(list, document["keep"])]
    elif document["best"] and document["step"] is not None:  # Format 1 records no more than this.
        rules = [({"best": 1, **document["best"]}, document["step"])]
    else:
        rules = []
    for rule, _ in rules:
        Keep(**rule)  # It raises for what is no rule.
    return [Lasting(rule, count(until)) for rule, until in rules]
