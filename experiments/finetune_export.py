"""Merges a fine-tuning run's adapters into its model, and writes a folder for transformers.

python -m experiments.finetune_export runs/tuned tuned-model
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl.app import UsageError

import jaxckpt
from experiments.finetune_source import BESIDE_THE_WEIGHTS, model_folder
from experiments.finetune_weights import merged


def export(run: str, target: Path, step: Any = None, model: str | None = None) -> int | None:
    """Returns the step. The weights come from the run alone, and the tokenizer from `model`."""
    saved = jaxckpt.info(run, step=step)
    state = jaxckpt.load(run, step=saved.step, arrays="lazy")
    settings = saved.metadata.get("settings", {}).get("config", {})
    if not (isinstance(state, dict) and "adapters" in state and "model" in settings):
        raise UsageError(f"{run} is not a run of experiments.finetune")
    adapters = jax.tree.leaves(state["adapters"])
    if step is None and not all(np.isfinite(np.asarray(each)).all() for each in adapters):
        raise UsageError(f"the adapters of step {saved.step} are not finite; name a --step")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is already there; name a new folder")
    try:
        source = model_folder(model or settings["model"], with_weights=False)
    except UsageError as error:
        raise UsageError(f"{error}. If the pretrained model has moved, pass --model") from error
    jaxckpt.export(target / "model.safetensors", merged(state), separator=".")
    for name in BESIDE_THE_WEIGHTS:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
    # Else transformers would round the merged weights to the pretrained ones' dtype.
    config = json.loads((source / "config.json").read_bytes())
    config |= {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
    (target / "config.json").write_text(json.dumps(config, indent=2))
    return saved.step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the --checkpoint_dir of experiments.finetune")
    parser.add_argument("target", type=Path, help="a new local folder")
    parser.add_argument("--step", type=step_or_best, help="a number or 'best'; else the newest")
    parser.add_argument("--model", help="where the pretrained model is now, if it has moved")
    args = parser.parse_args()
    try:
        step = export(args.run, args.target.expanduser(), args.step, args.model)
    except (UsageError, jaxckpt.CheckpointError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"exported step {step} to {args.target}")


def step_or_best(text: str) -> int | str:
    return text if text == "best" else int(text)


if __name__ == "__main__":
    main()
