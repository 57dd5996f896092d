import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxckpt.health import StepSummary
from jaxckpt.policy import Keep, steps_to_keep

LOSSES = {0: 9, 3: float("nan"), 9: 1, 12: 7, 14: 1, 31: None, 33: 8}
SAVED = [
    StepSummary(step, 10.0 * step, {} if loss is None else {"loss": loss})
    for step, loss in LOSSES.items()
]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (Keep(), {31, 33}),
        (Keep(last=0), {33}),
        (Keep(last=None), set(LOSSES)),
        (Keep(last=1, every_steps=10), {0, 12, 31, 33}),
        (Keep(last=1, every_secs=130), {0, 14, 31, 33}),
        (Keep(last=1, best=1, metric="loss"), {9, 33}),
        (Keep(last=1, best=9, metric="loss", mode="max"), {0, 9, 12, 14, 33}),
    ],
)
def test_each_rule_keeps_its_steps(keep, kept):
    assert steps_to_keep(keep, SAVED[::-1]) == kept


@given(st.lists(st.tuples(st.integers(1, 9), st.floats()), max_size=30))
def test_pruning_after_each_save_ends_as_pruning_once_would(saves):
    keep = Keep(last=2, every_steps=10, every_secs=25, best=2, metric="loss")
    everything, left, step = [], [], 0
    for gap, loss in saves:
        step += gap
        everything.append(StepSummary(step, 1.5 * step, {"loss": loss}))
        left.append(everything[-1])
        left = [each for each in left if each.step in steps_to_keep(keep, left)]
    assert {each.step for each in left} == steps_to_keep(keep, everything)


@pytest.mark.parametrize(
    "options", [{"last": -1}, {"last": 1.5}, {"best": 1}, {"every_secs": 0}, {"mode": "low"}]
)
def test_a_bad_rule_is_refused(options):
    with pytest.raises(ValueError, match="Keep"):
        Keep(**options)
