import io
import json
import pickle
import shutil

import numpy as np
import pytest

import jaxckpt
from jaxckpt import interop
from jaxckpt.interop.names import step_in
from jaxckpt.storage import locate
from tests.interop.reading import CORPUS, SAMPLES, opened

WEIGHTS = pickle.dumps({"params": {"kernel": np.ones(2)}})
SAFETENSORS = CORPUS / "deepspeed-expected/epoch=0-step=4-ema.safetensors"


def npz(*names):
    buffer = io.BytesIO()
    np.savez(buffer, **{name: np.ones(2) for name in names})
    return buffer.getvalue()


def steps(folder):
    return {step: place.name for step, place in interop.find_steps(locate(folder)).items()}


def everything(folder):
    return [place.name for place in interop.find_any(locate(folder))]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("10", 10),
        ("000010.pth.tar", 10),
        ("ckpt_10.pickle", 10),
        ("ckpt10.pkl", 10),
        ("checkpoint_10", 10),
        ("checkpoint-10", 10),
        ("model.ckpt-10", 10),
        ("global_step10", 10),
        ("epoch=2-step=10.ckpt", 10),
        ("epoch=2-step=10-v1.ckpt", 10),
        ("model_epoch10_loss0.25.pt", 10),
        ("resnet50_10.pth", 10),
        ("run3_10_seed_4.npz", 10),
        ("network-snapshot-000010.pkl", 10),
        ("weights.10-0.53.pt", 10),
        ("resnet50.pth", None),
        ("llama-7b.safetensors", None),
        ("params-jax0.4.30.pkl", None),
        ("model-00001-of-00002.safetensors", None),
        ("mp_rank_00_model_states.pt", None),
        ("pretrain.pkl", None),
        ("arrays-0123456789abcdef-0001-010.safetensors", None),
    ],
)
def test_the_step_in_a_name(name, step):
    assert step_in(name) == step


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        (CORPUS / "stylegan2-jax0.3.15", [2, 10]),
        (CORPUS / "flax-msgpack", [2, 10]),
        (CORPUS / "orbax-0.2.3", [3]),
        (CORPUS / "orbax-0.5.20", [4]),
        (CORPUS / "orbax-new", [2, 10]),
        (CORPUS / "deepspeed", [4, 12, 44]),
        (CORPUS / "deepspeed-expected", [4, 12, 44]),
        (CORPUS / "torch-pth-tar", [10, 20]),
        (SAMPLES / "jax0.4.18/flax", [5]),
        (SAMPLES / "jax0.4.18/manager", [7]),
        (SAMPLES / "jax0.4.35/flax", [5]),
        (SAMPLES / "jax0.4.35/manager", [7]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_steps_are_in_numeric_order(folder, expected):
    assert opened(folder) is None
    found = steps(folder)
    assert list(found) == expected
    assert everything(folder)[-len(expected) :] == list(found.values())
    for step, name in found.items():
        with opened(folder / name) as checkpoint:
            assert checkpoint.step == step


def test_what_else_users_keep_in_a_run_is_no_checkpoint(tmp_path):
    files = {
        "train_1.log": b"step 1",
        "metrics.jsonl": b"{}\n",
        "step_100.png": b"\x89PNG",
        "ckpt_10.json": b"{}",
        "events.out.tfevents.1700000000.host.1": b"\x18\0\0\0",
        "config.pkl": pickle.dumps({"weight_decay": np.float32(0.1)}),
        "model_config.pkl": pickle.dumps({"width": 3}),
        "run_3.pkl": pickle.dumps({"lr": 0.1}),
        "mnist.npz": npz("x_train", "y_train"),
        "cifar_10.npz": npz("images", "labels"),
        "digits_0.npz": npz("x", "y"),
        "fid_stats.npz": npz("mu", "sigma"),
        "samples_100.npz": npz("arr_0"),
        "tokenizer.model": b"\n\x0e\n\x05<unk>",
        "best_loss.npy": b"\x93NUMPY",
        "fixed_noise.pt": WEIGHTS,
        "train-00000-of-00002.bin": bytes(100),
        "train.bin": bytes(100),
        "ckpt_20.pickle.tmp": WEIGHTS,
        "checkpoint_tmp": WEIGHTS,
        ".ckpt_20.pickle.aB3x": WEIGHTS,
        "checkpoint": b'model_checkpoint_path: "a"',
        "notes": b"",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for name in ("step_00000010", "step_00000010_backup", "best", "pretrain.pkl.run/step_00000001"):
        jaxckpt.save(tmp_path / name, {"params": np.ones(2)})
    shutil.copytree(CORPUS / "orbax-new/2/default", tmp_path / f"step_00000020/sharded-{'0' * 16}")
    shutil.copytree(CORPUS / "orbax-new/2", tmp_path / "30.orbax-checkpoint-tmp-123")
    (tmp_path / "images/100").mkdir(parents=True)
    (tmp_path / "40").mkdir()
    (tmp_path / "latest").symlink_to("gone")
    (tmp_path / "loop").symlink_to("loop")
    assert (everything(tmp_path), steps(tmp_path), opened(tmp_path)) == ([], {}, None)


@pytest.mark.parametrize(
    ("name", "data", "step"),
    [
        ("ckpt_10.pickle", WEIGHTS[:20], 10),
        ("checkpoint_10", b"", 10),
        ("000010.pth.tar", b"<html>", 10),
        ("step_10.npz", npz("w"), 10),
        ("10.npz", npz("w"), 10),
        ("10.pkl", WEIGHTS[:20], 10),
        ("gan_10", WEIGHTS, 10),
        ("pretrain.pkl", b"", None),
        ("pretrain.pkl_old", WEIGHTS, None),
        ("byol.pkl", WEIGHTS, None),
        ("vit.npz", npz("head/kernel"), None),
        ("best.pth.tar", b"", None),
        ("model.safetensors.index.json", b"", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_is_found_even_if_it_is_damaged(tmp_path, name, data, step):
    (tmp_path / name).write_bytes(data)
    assert everything(tmp_path) == [name]
    assert steps(tmp_path) == ({} if step is None else {step: name})


def test_the_runs_own_series_wins_over_files_beside_it(tmp_path):
    for name in ("ckpt_10.pt", "ckpt_10.pt.bak", "ema_20.pt", "optimizer_10.pt", "resnet_50.pt"):
        (tmp_path / name).write_bytes(WEIGHTS)
    assert steps(tmp_path) == {10: "ckpt_10.pt"}


def test_two_equal_series_are_not_chosen_between(tmp_path):
    for name in ("G_10.pth", "D_10.pth"):
        (tmp_path / name).write_bytes(WEIGHTS)
    assert (steps(tmp_path), everything(tmp_path)) == ({}, ["D_10.pth", "G_10.pth"])


def test_an_orbax_step_that_was_never_committed_is_no_step(tmp_path):
    run = shutil.copytree(CORPUS / "orbax-new", tmp_path / "run")
    (run / "10/commit_success.txt").unlink()
    (run / "10/_CHECKPOINT_METADATA").write_text(json.dumps({"commit_timestamp_nsecs": None}))
    assert (steps(run), everything(run)) == ({2: "2"}, ["2"])


def test_orbax_steps_that_are_named_like_ours_are_found(tmp_path):
    shutil.copytree(CORPUS / "orbax-new/2", tmp_path / "step_00000002")
    assert steps(tmp_path) == {2: "step_00000002"}


def test_deepspeeds_own_layout_means_its_highest_step(tmp_path):
    for step in (9, 10):
        source = CORPUS / "deepspeed/epoch=0-step=4.ckpt/checkpoint"
        shutil.copytree(source, tmp_path / f"global_step{step}")
    (tmp_path / "latest").write_text("global_step9")
    assert (opened(tmp_path), list(steps(tmp_path))) == (None, [9, 10])


def test_numbered_folders_that_hold_a_model_are_steps(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    shutil.copy(SAFETENSORS, tmp_path / "checkpoint-500/model.safetensors")
    (tmp_path / "checkpoint-500/rng_state_0.pth").write_bytes(WEIGHTS)
    shutil.copytree(SAMPLES / "torch/sharded", tmp_path / "checkpoint-1000")
    assert list(steps(tmp_path)) == [500, 1000]
    with opened(tmp_path / "checkpoint-500") as checkpoint:
        assert (checkpoint.step, checkpoint.format_name) == (500, "safetensors")
