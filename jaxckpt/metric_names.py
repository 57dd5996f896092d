"""What a metric's name tells: whether lower or higher is better, and whether it is misspelt.

A wrong guess deletes the best checkpoint. So a name decides only if it has a well-known word, and
nothing else in it could turn that word's meaning around.
"""

import re
from collections.abc import Collection
from typing import Literal, TypeAlias

Mode: TypeAlias = Literal["min", "max"]


def _any_of(phrases: str) -> str:
    """Returns a pattern. It is compiled at its first use, so that `jaxckpt ls` starts sooner."""
    alternatives = [" ".join(phrase.split()) for phrase in phrases.split(",")]
    return rf"\b(?:{'|'.join(alternatives)})s?\b"


_LOWER_IS_BETTER = _any_of(
    """loss, losses, error, err, perplexity, ppl, nll, xent, cross entropy, crossentropy, logloss,
    bpb, bpc, bpd, bits per byte, bits per char, bits per character, bits per dim, mse, rmse, mae,
    mape, wer, cer, ece, brier, regret, fid, kid, fvd, frechet, frechet distance, lpips"""
)
_HIGHER_IS_BETTER = _any_of(
    """accuracy, acc, f 1, precision, recall, auc, auroc, auprc, ap, map, iou, miou, dice, mcc,
    r 2, exact match, bleu, rouge, rougel, meteor, cider, ndcg, mrr, psnr, ssim, inception score,
    reward, return, success, win rate"""
)
_REVERSING = _any_of("neg, negative, negated, minus, inv, inverse, std, var, variance, delta, to")
"""As in "neg_loss", "std_reward" or "steps_to_success"."""
_NEUTRAL = _any_of(
    """train, training, val, valid, validation, dev, eval, evaluation, test, held out, holdout,
    mean, avg, average, median, total, sum, ema, smoothed, macro, micro, weighted, full, all,
    rate, score, value, percent, pct, top, at, k, l, [0-9]+, per, step, batch, epoch, episode,
    token, real, fake, g, d, gen, disc, generator, discriminator"""
)
"""All that may follow the well-known word. "loss_scale" is no loss, and "reward_std" no reward."""


def mode_of(metric: str) -> Mode | None:
    """Returns "min" for a name such as "val/loss", "max" for "top1_accuracy", and else None."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", metric)
    words = " ".join(re.findall(r"[^\W\d_]+|\d+", spaced.lower()))
    is_subtracted = re.search(r"(^|/)(1 ?)?-", metric)
    lower, higher = re.search(_LOWER_IS_BETTER, words), re.search(_HIGHER_IS_BETTER, words)
    if is_subtracted or re.search(_REVERSING, words) or bool(lower) == bool(higher):
        return None
    known_words = _LOWER_IS_BETTER if lower else _HIGHER_IS_BETTER
    ending = re.split(known_words, words)[-1]
    if re.sub(_NEUTRAL, "", ending).strip():
        return None
    return "min" if lower else "max"


def other_spelling(metric: str, names: Collection[str]) -> str | None:
    """Returns the name that differs from `metric` only in case or separators, if it is absent."""
    if metric in names:
        return None
    return next((name for name in names if _letters(name) == _letters(metric)), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
