import gzip
import pickle

import numpy as np
import pytest

from jaxckpt import limits
from jaxckpt.errors import CorruptError, UnsupportedError
from tests.interop.reading import CORPUS, LFS, SAMPLES, opened, read_bytes
from tests.interop.writing import zipped

HTML = "<!DOCTYPE html>\n<html><body>404</body></html>"


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (b"", CorruptError, "is empty"),
        (LFS, CorruptError, "Git LFS pointer"),
        (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), CorruptError, "Git LFS pointer"),
        (HTML.encode(), CorruptError, "HTML page"),
        (HTML.encode("utf-16"), CorruptError, "HTML page"),
        (b"\n <!-- a -->\n<HTML lang=en>", CorruptError, "HTML page"),
        (b"<?xml version='1.0'?><Error>AccessDenied</Error>", CorruptError, "error reply"),
        (bytes(4096), CorruptError, "zeros"),
        (gzip.compress(gzip.compress(pickle.dumps({}))), UnsupportedError, "gzip"),
        (b"\x89PNG\r\n\x1a\n" + bytes(20), UnsupportedError, "picture"),
        (b'{"error": "Repository not found"}', UnsupportedError, "text.*Repository not found"),
        (b"cannot find this entry", UnsupportedError, "text"),
        (bytes(range(200, 256)), UnsupportedError, "not a checkpoint"),
        (zipped("notes.txt"), UnsupportedError, "Unpack"),
        (b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n.", UnsupportedError, "joblib.load"),
        (b"\x80\x06N.", UnsupportedError, "protocol 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(tmp_path, data, error, message):
    with pytest.raises(error, match=f"model.ckpt .*{message}"):
        read_bytes(tmp_path, data, "model.ckpt")


@pytest.mark.parametrize(
    "path",
    [
        CORPUS / "byol/pretrain.pkl",
        CORPUS / "stylegan2-jax0.4.13/ckpt_3.pickle",
        CORPUS / "flax-msgpack/checkpoint_2",
        CORPUS / "torch-pth-tar/best.pth.tar",
        CORPUS / "deepspeed-expected/epoch=0-step=4-ema.safetensors",
        SAMPLES / "torch/legacy.pt",
        SAMPLES / "python2/protocol0.pkl",
    ],
    ids=lambda path: path.name,
)
def test_a_file_that_is_cut_off_anywhere_says_so(tmp_path, path):
    data = path.read_bytes()
    for size in [*range(1, 30), *range(30, len(data), len(data) // 20), len(data) - 1]:
        with pytest.raises(CorruptError, match="cut off"):
            read_bytes(tmp_path, data[:size])


def test_nothing_there_and_a_plain_folder_are_none(tmp_path):
    assert opened(tmp_path / "missing") is None
    assert opened(tmp_path) is None


def doubling(levels):
    tree = [1]
    for _ in range(levels):
        tree = [tree, tree]
    return tree


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(doubling(60)), "leaves"),
        (pickle.dumps({"k" * 100_000: doubling(18)}), "names"),
        (pickle.dumps([np.zeros(100_000)] * 100_000), "bytes of arrays"),
        (b"\x80\x02N" + b"\x85" * 100_000 + b".", "deep"),
        (b"\x80\x02}N" + b"\x85" * 100_000 + b"Ns.", "deep"),
        (b"\x91" * 100_000 + b"\xc0", "deep"),
        ((2_000_000).to_bytes(8, "little") + b'{"a":' * 400_000, "deep"),
        (pickle.dumps({n * (2**61 - 1): 0 for n in range(2000)}), "collide"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused(tmp_path, data, message):
    with pytest.raises(UnsupportedError, match=message):
        read_bytes(tmp_path, data)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}, pickle.PickleError])
def test_the_depth_limit_is_that_of_our_own_format(tmp_path, wrap):
    levels = 2 if wrap is pickle.PickleError else 1
    tree = np.arange(2)
    for _ in range(limits.MAX_DEPTH // levels):
        tree = wrap(tree)
    assert read_bytes(tmp_path, pickle.dumps(tree))
    with pytest.raises(UnsupportedError, match="deep"):
        read_bytes(tmp_path, pickle.dumps([tree]))


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04\x8e" + (1 << 50).to_bytes(8, "little"),
        b"\x81\xa1a\xdd\xff\xff\xff\xff",
        pickle.dumps(np.zeros(3), 2).replace(b"K\x03\x85", b"J\xff\xff\xff\x7f\x85"),
        b"\x93NUMPY\x01\x00\x40\x00"
        + b"{'descr':'<f8','fortran_order':False,'shape':(99999999999999,)}\n",
    ],
    ids=["pickled bytes", "msgpack list", "pickled array", "npy"],
)
def test_declared_sizes_are_checked_before_anything_is_allocated(tmp_path, data):
    with pytest.raises(CorruptError):
        read_bytes(tmp_path, data)


def test_a_files_control_characters_do_not_reach_the_message(tmp_path):
    with pytest.raises(UnsupportedError) as caught:
        read_bytes(tmp_path, pickle.dumps(np.zeros(3), 2).replace(b"f8", b"\x1b["))
    assert str(caught.value).isprintable()
