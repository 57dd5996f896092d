"""A metric's name decides which step is best only where it leaves no doubt."""

import dataclasses

import pytest

import jaxckpt
from jaxckpt import Checkpointer, Keep

LOWER = """loss val/loss Loss/train valLoss loss/real l1_loss top5_error error_rate FID fid50k_full
eval/perplexity val_ppl RMSE bits_per_byte cross-entropy pixel_pca_frechet"""
HIGHER = """accuracy eval/top1_acc acc@5 F1 f1_macro val_f1_score reward episode_return mAP mIoU
AverageReturn eval/episode_rewards success_rate rougeL bleu4 roc_auc"""
IN_DOUBT = """score held_out gap lossless accel neg_loss -loss 1-accuracy loss_scale reward_std
std_reward reward_loss error_reduction accuracy_drop steps_to_success"""


def best_of_three(folder, keep):
    with Checkpointer(folder, keep=keep) as ckpt:
        for step, value in enumerate([0.1, 0.9, 0.5]):
            ckpt.save(step, 0, metrics={keep.metric: value})
    return jaxckpt.steps(folder)[0], jaxckpt.info(folder, step="best").step


@pytest.mark.parametrize(("names", "best"), [(LOWER, 0), (HIGHER, 1)], ids=["lower", "higher"])
def test_a_well_known_name_decides_which_step_is_best(tmp_path, names, best):
    for number, name in enumerate(names.split()):
        keep = Keep(last=1, best=1, metric=name)
        assert best_of_three(tmp_path / str(number), keep) == (best, best), name


@pytest.mark.parametrize("name", IN_DOUBT.split())
def test_any_other_name_needs_a_mode(name):
    with pytest.raises(ValueError, match='mode="min" or mode="max"'):
        Keep(best=1, metric=name)


def test_a_given_mode_wins_and_an_inferred_one_follows_the_name(tmp_path):
    keep = Keep(last=1, best=1, metric="loss")
    assert best_of_three(tmp_path / "a", dataclasses.replace(keep, mode="max")) == (1, 1)
    assert best_of_three(tmp_path / "b", dataclasses.replace(keep, metric="accuracy")) == (1, 1)
