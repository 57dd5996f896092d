import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from absl.app import UsageError

import jaxckpt
from experiments.finetune import FineTuning
from experiments.finetune_export import export
from experiments.finetune_source import read_tokenizer
from jaxckpt.trackers.jsonl import read_points
from tests.runner import jobs

MODULE = "experiments.finetune"
TINY = Path(__file__).parent / "tiny_gpt2"
TOKENS = np.arange(0, 256, 32)[None]
TINY_LOGITS = np.load(TINY.with_suffix(".logits.npy"))
SMALL = {"model": str(TINY), "context": 8, "batch_size": 4, "rank": 2, "learning_rate": 0.02}


def experiment(**settings):
    config = FineTuning.default_config()
    config.update(settings)
    return FineTuning(config, seed=0, max_steps=1)


def logits(state, tokens=TOKENS):
    return np.asarray(jax.jit(lambda state: state.model(tokens, state.adapters))(state))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "my.txt").write_text("Où est la gare? The station is here.\n" * 200)
    return str(tmp_path / "my.txt")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


@pytest.mark.slow
def test_the_sharded_model_gives_the_logits_of_transformers(text):
    state = experiment(**SMALL, data=text).init()
    assert state.model.blocks.qkv.kernel[...].addressable_data(0).shape == (3, 12, 36 // 4)
    np.testing.assert_allclose(logits(state), TINY_LOGITS, atol=1e-4)


@pytest.mark.slow
def test_half_precision_files_without_the_prefix_and_older_tokenizers_load(copy, text):
    weights = jaxckpt.load(TINY, arrays="lazy")
    bare = {name.removeprefix("transformer."): array for name, array in weights.items()}
    (copy / "model.safetensors").unlink()
    jaxckpt.export(copy, bare, dtype="float16", max_file_size=8000)
    read_tokenizer(copy).model.save(str(copy))
    (copy / "tokenizer.json").unlink()

    tuning = experiment(**SMALL | {"model": str(copy)}, data=text)
    np.testing.assert_array_equal(tuning.held_out, experiment(**SMALL, data=text).held_out)
    np.testing.assert_allclose(logits(tuning.init()), TINY_LOGITS, atol=1e-2)


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_bits_and_its_export_is_the_tuned_model(
    tmp_path, text, copy
):
    env = jobs.quick_compiles(tmp_path / "compiled")
    flags = [f"--config.{name}={value}" for name, value in SMALL.items()]
    flags += [f"--data={text}", "--save_checkpoint_interval=0.01", "--eval_interval=0"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    last = jobs.kill_and_resume(MODULE, killed, flags, env, signals=[signal.SIGKILL])
    jobs.run(MODULE, [*flags, f"--checkpoint_dir={whole}", f"--max_steps={last}"], env)
    jobs.assert_same_state(killed, whole)

    assert export(str(killed), tmp_path / "out") == last
    tuned = logits(jaxckpt.load(killed, experiment(**SMALL, data=text).init()))
    exported = experiment(**SMALL | {"model": str(tmp_path / "out")}, data=text).init()
    assert np.abs(tuned - TINY_LOGITS).max() > 0.01
    np.testing.assert_allclose(logits(exported), tuned, atol=1e-4)
    assert jaxckpt.load(tmp_path / "out").keys() == jaxckpt.load(TINY).keys()
    (copy / "config.json").write_text('{"dtype": "bfloat16"}')
    export(str(killed), tmp_path / "half", model=str(copy))
    assert json.loads((tmp_path / "half/config.json").read_text()) == {"dtype": "float32"}
    with pytest.raises(UsageError, match="already there"):
        export(str(killed), tmp_path / "out")
    diverged = jaxckpt.load(killed)
    diverged["adapters"] = jax.tree.map(lambda each: each * np.nan, diverged["adapters"])
    with jaxckpt.Checkpointer(killed) as ckpt:
        ckpt.save(last + 1, diverged, metadata=jaxckpt.info(killed).metadata)
    with pytest.raises(UsageError, match="not finite"):
        export(str(killed), tmp_path / "diverged")


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        ({"model_type": "llama"}, {}, "model_type='llama'"),
        ({"activation_function": "relu"}, {}, "activation_function='relu'"),
        ({"tie_word_embeddings": False}, {}, "tie_word_embeddings=False"),
        ({"vocab_size": 100}, {}, "more tokens than the model"),
        ({}, {"context": 17}, "at most 16"),
        ({}, {"model": "./nowhere"}, "must be a folder or a name"),
    ],
)
def test_a_model_that_cannot_be_tuned_is_refused_with_the_reason(
    copy, text, config, settings, reason
):
    path = copy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(UsageError, match=reason):
        experiment(**SMALL | {"model": str(copy), "data": text} | settings)


@pytest.mark.ci
def test_distilgpt2_comes_in_and_goes_back_to_transformers(tmp_path, text):
    import torch
    import transformers

    def their_logits(folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not report["missing_keys"]
        with torch.no_grad():
            return model(torch.tensor(tokens)).logits.numpy()

    tuning, run, out = experiment(data=text), tmp_path / "run", tmp_path / "out"
    tokens, fresh = tuning.held_out[:2, :24], tuning.init()
    before = logits(fresh, tokens)
    np.testing.assert_allclose(before, their_logits(tuning.folder), rtol=0, atol=1e-3)

    flags = [f"--checkpoint_dir={run}", f"--data={text}", "--max_steps=4", "--log_interval=1"]
    flags += ["--config.context=16", "--config.batch_size=4", "--config.eval_batches=1"]
    jobs.run(MODULE, flags, {"JAX_NUM_CPU_DEVICES": "2"})
    assert [point["step"] for point in read_points(run) if "loss" in point] == [1, 2, 3, 4]
    assert "exported step 4" in jobs.run("experiments.finetune_export", [run, out])
    tuned = logits(jaxckpt.load(run, fresh), tokens)
    assert np.abs(tuned - before).max() > 0.1
    np.testing.assert_allclose(tuned, their_logits(out), rtol=0, atol=1e-3)
    assert (
        transformers.AutoTokenizer.from_pretrained(out).decode(tokens[0]) in Path(text).read_text()
    )


@pytest.mark.ci
def test_transformers_loads_a_sharded_export(copy):
    import torch
    import transformers

    (copy / "model.safetensors").unlink()
    jaxckpt.export(copy, jaxckpt.load(TINY, arrays="lazy"), max_file_size=8000)
    assert len(list(copy.glob("model-*.safetensors"))) > 1
    model = transformers.AutoModelForCausalLM.from_pretrained(copy)
    np.testing.assert_allclose(model(torch.tensor(TOKENS)).logits.detach(), TINY_LOGITS, atol=1e-5)
