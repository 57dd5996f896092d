"""What to do about a template that does not fit. No advice here drops trained values unsaid."""

from typing import Any

import jax

from jaxckpt import flax_versions
from jaxckpt.devices.targets import StandIn
from jaxckpt.restoring.matching import Matcher
from jaxckpt.text import listing
from jaxckpt.tree.flatten import Flat, leaves_of
from jaxckpt.tree.holders import NNX
from jaxckpt.tree.patterns import is_within

FOR_THE_RUNNER = (
    "Use the --config that it was saved with. Or start a new run with --init_from, and name the "
    "leaves that differ in --init_skip. To load a part, give the experiment a warm_start()."
)
_CARRY_OVER = (
    "To carry their values over, pass migrate=... to resume, or change the tree of load(path, "
    'arrays="lazy").'
)


def advice_for(matcher: Matcher, root: str, stored: Any, will_train: bool) -> str:
    """`will_train` says that later saves will replace the checkpoint, with all that is left out."""
    missing, extra = matcher.missing, matcher.extra
    if missing == [""] and not matcher.unknown_classes:
        return "The template is one value. Pass a state as `like`, and a step number as step=..."
    if matcher.unknown_classes:
        return (
            f"If {matcher.unknown_classes[0]} was saved through jaxckpt.register, this program "
            "must register it too."
        )
    if not root and (part := _part_like_the_template(missing, extra)):
        if will_train:
            return f"The template looks like the checkpoint's {part!r}. Pass the whole state."
        return f"The template looks like a part of the checkpoint: pass only={part!r}."
    if missing and root and all(is_within(each, [f"{root}/{root}"]) for each in missing):
        return f"With only={root!r}, the template is that subtree itself, and no dict around it."
    if matcher.differences and len(matcher.differences) == len(matcher.other_dtypes):
        return 'Give the template the saved dtypes, or pass dtypes="saved".'
    if matcher.differences:
        return (
            "To start such leaves afresh, without their saved values, pass skip=[...]. "
            + _CARRY_OVER
        )
    if matcher.statics.differences:
        names = [name for name, _ in matcher.statics.differences[:5]]
        return (
            "The saved values belong with the saved table or order, so build the template with "
            f"that. If they do not depend on it, skip={names!r} keeps the template's."
        )
    stored_names = [leaf.name for leaf in Flat(stored).leaves]
    if changed := flax_versions.changed_subtrees([*missing, *extra], stored_names):
        return (
            "Flax 0.11 took the model out of nnx.Optimizer, and gave each layer its own random "
            "stream. If the state has the model under a name of its own too, load all else, and "
            f"keep the template's streams, with skip={changed!r}."
        )
    if not matcher.matched and not root:
        return "No name matches. If this is another program's run, use another folder."
    if not extra and _may_have_lost_ties(matcher):
        return (
            "jax.eval_shape unties the weights that NNX modules share. If these are tied, make the "
            "template with nnx.eval_shape, or call resume(init=new_state) with none. Only if they "
            "are new, and so were never trained, name them in skip=[...], or pass strict=False."
        )
    if missing and extra:
        return f"If these leaves have new names, pass rename={{old: new}}. {_CARRY_OVER}"
    if missing:
        return (
            "To keep the template's values for what is missing, pass skip=[...] with those names, "
            "or strict=False. If training has deleted them, that would bring them back: take them "
            "out of the template instead."
        )
    if will_train:
        return (
            f"Add {listing(list(extra), 3)} to the template, or the next saves will lack those "
            "values. Only if they are no longer wanted, name them in skip=[...]."
        )
    return "To load a part, pass only=..., or name the rest in skip=[...]."


def _may_have_lost_ties(matcher: Matcher) -> bool:
    """Whether an abstract NNX variable is missing, and one of its shape and dtype is not."""
    modules = [b for flat in matcher.templates for b in flat.branches if b.level.holder is NNX]
    forms = {
        leaf.name: (leaf.value.shape, leaf.value.dtype)
        for module in modules
        for leaf in leaves_of(module)
        if isinstance(leaf.value, jax.ShapeDtypeStruct) and not isinstance(leaf.value, StandIn)
    }
    missing = set(matcher.missing)
    found = {form for name, form in forms.items() if name not in missing}
    return any(forms.get(name) in found for name in missing)


def _part_like_the_template(missing: list[str], extra: dict[str, Any]) -> str | None:
    if not missing:
        return None
    found = next((name for name in extra if name.endswith("/" + missing[0])), "")
    prefix = found.removesuffix("/" + missing[0])
    return prefix if found and all(f"{prefix}/{name}" in extra for name in missing) else None
