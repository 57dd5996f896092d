"""What is special to gfile. `gs://` must not reach TensorFlow here: see test_gfile_gcs.py."""

import importlib.util
import os
import sys

import pytest

from jaxckpt.errors import StorageError, UnsupportedError
from jaxckpt.storage import Entry, LocalLocation, buckets, gfile, locate
from tests.storage.test_contract import put


@pytest.mark.parametrize(
    ("path", "parent"),
    [("gs://b/a/c", "gs://b/a"), ("gs://b", "gs://b"), ("file:///a", "file:///"), ("/a", "/")],
)
def test_the_parent_stops_at_the_top(path, parent):
    assert str(gfile.GfileLocation(path).parent) == parent


@pytest.mark.parametrize("start", ["file://", "file://localhost", "file:", "FILE://"])
def test_a_file_url_is_local(tmp_path, start):
    place = locate(f"{start}{tmp_path}/a b")
    assert type(place) is LocalLocation and place.local_path == f"{tmp_path}/a b"


def test_gs_goes_through_gfile_only_without_obstore(monkeypatch, moto):
    moto.use(monkeypatch, "gs")
    monkeypatch.setattr(gfile, "locate_with_gfile", lambda scheme, rest: "through gfile")
    assert isinstance(locate("gs://bucket/run"), buckets.BucketLocation)
    assert locate("gs://bucket/run", "gfile") == "through gfile"
    if importlib.util.find_spec("tensorflow"):
        monkeypatch.setitem(sys.modules, "obstore", None)
        assert locate("gs://bucket/run") == "through gfile"


def test_without_tensorflow_other_back_ends_serve(monkeypatch, tmp_path, moto):
    moto.use(monkeypatch, "gs")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setattr(gfile, "_tensorflow", gfile._tensorflow.__wrapped__)
    assert importlib.util.find_spec("tensorflow") is None
    assert isinstance(locate(f"file://{tmp_path}"), LocalLocation)
    assert isinstance(locate("gs://bucket/run"), buckets.BucketLocation)
    with pytest.raises(UnsupportedError, match=r"jaxckpt\[gfile\]"):
        locate(tmp_path, "gfile")


@pytest.mark.slow
class TestOnTensorFlow:
    def test_it_is_kept_off_the_accelerators(self, monkeypatch):
        import tensorflow as tf

        hidden = []
        monkeypatch.setattr(tf.config, "set_visible_devices", lambda *given: hidden.append(given))
        gfile._tensorflow.__wrapped__()
        assert hidden == [([], "GPU"), ([], "TPU")]

    def test_using_files_starts_none_of_its_devices(self, tmp_path, monkeypatch):
        from tensorflow.python.eager import context

        monkeypatch.setattr(context.Context, "ensure_initialized", lambda self: 1 / 0)
        gfile._tensorflow.__wrapped__()
        assert put(locate(tmp_path / "file", "gfile")).read_bytes() == b"content"

    def test_an_unknown_scheme_lists_the_known_ones(self):
        with pytest.raises(UnsupportedError, match=r"nosuch://a/b.*file://.*s3://"):
            locate("nosuch://a/b")

    def test_its_errors_become_storage_errors(self, tmp_path):
        with pytest.raises(StorageError, match="missing/file"):
            locate(f"file://{tmp_path}/missing/file", "gfile").write([b"x"], 1)

    def test_links_are_seen_and_only_they_are_deleted(self, tmp_path):
        (tmp_path / "deep" / "target").mkdir(parents=True)
        (tmp_path / "link").symlink_to(tmp_path / "deep" / "target")
        assert Entry("link", True, True) in locate(f"file://{tmp_path}", "gfile").entries()
        put(locate(f"file://{tmp_path}/link/../file", "gfile"))
        assert (tmp_path / "deep" / "file").read_bytes() == b"content"
        locate(f"file://{tmp_path}/link", "gfile").delete()
        assert os.listdir(tmp_path) == ["deep"] and (tmp_path / "deep" / "target").is_dir()

    def test_a_mounted_file_is_synced_before_it_appears(self, tmp_path, monkeypatch):
        synced = []

        def record(descriptor):
            synced.append((os.fstat(descriptor).st_ino, (tmp_path / "file").exists()))

        monkeypatch.setattr(os, "fsync", record)
        locate(f"file://{tmp_path}/file", "gfile").publish_bytes(b"x", replace=False)
        assert synced == [
            ((tmp_path / "file").stat().st_ino, False),
            (tmp_path.stat().st_ino, True),
        ]

    def test_a_whole_read_does_not_trust_a_remembered_size(self, tmp_path, monkeypatch):
        (tmp_path / "file").write_bytes(b"longer now")
        monkeypatch.setattr(gfile.GfileLocation, "size", lambda self: 3)
        assert gfile.GfileLocation(f"file://{tmp_path}/file").read_bytes() == b"longer now"
