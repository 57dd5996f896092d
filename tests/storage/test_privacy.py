"""Secrets stay out of what is written and raised, and a replaced file keeps its mode."""

import json
import os
import stat
import traceback

import numpy as np
import pytest
import safetensors.numpy

import jaxckpt
from jaxckpt import Checkpointer, StorageError
from jaxckpt.cli import main
from jaxckpt.redaction import REDACTED
from jaxckpt.storage import bucket_client, local
from tests.storage.proxy import Proxy

SECRET = "NotARealSecret01"
SETTINGS = {"hf_token": SECRET, "db": f"postgres://me:{SECRET}@db/a", "eos_token": "end"}
STORED = {"hf_token": REDACTED, "db": f"postgres://{REDACTED}@db/a", "eos_token": "end"}
STATE = {"w": np.ones(300), "b": np.ones(300)}


def files_in(path):
    return [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]


def holds_the_secret(path):
    return any(SECRET.encode() in each.read_bytes() for each in files_in(path))


def test_metadata_is_stored_without_its_secrets(tmp_path):
    for name in ("model", "model.safetensors"):
        jaxckpt.save(tmp_path / name, STATE, metadata={"config": SETTINGS})
    with Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, STATE, metadata={"config": SETTINGS})
    for path in tmp_path.iterdir():
        assert jaxckpt.info(path).metadata == {"config": STORED}
    assert not holds_the_secret(tmp_path)


@pytest.mark.parametrize("write", [jaxckpt.save, jaxckpt.export])
def test_a_leaf_of_the_state_is_no_secret(tmp_path, write):
    write(tmp_path / "model.safetensors", {**STATE, "password": SECRET})
    assert holds_the_secret(tmp_path)


@pytest.mark.parametrize("to", ["jaxckpt", "safetensors"])
def test_exports_and_conversions_carry_no_secret(tmp_path, to):
    # A header holds only text, so tools put a whole configuration into it as JSON.
    header = SETTINGS | {"config": json.dumps({"hub": SETTINGS})}
    safetensors.numpy.save_file(STATE, tmp_path / "theirs.safetensors", header)
    converted, exported = tmp_path / "converted", tmp_path / "exported"
    assert main(["convert", str(tmp_path / "theirs.safetensors"), str(converted), "--to", to]) == 0
    jaxckpt.export(exported, STATE, metadata=header)
    for path in (converted, exported):
        metadata = jaxckpt.info(path).metadata
        assert STORED.items() <= metadata.items() and not holds_the_secret(path)
        assert json.loads(metadata["config"]) == {"hub": STORED}


@pytest.mark.parametrize(
    ("path", "variables"),
    [
        ("s3://me:{secret}@runs/a", {}),
        ("s3:/me:a/{secret}@runs/a", {}),
        ("az://runs/a?sv=1&sig={secret}", {}),
        ("https://me:{secret}@{host}/a", {}),
        ("s3://runs/a", {"AWS_ENDPOINT_URL": "http://me:{secret}@{host}"}),
        ("s3://runs/a", {"AWS_ENDPOINT_URL": "me:{secret}@{host}"}),
        ("s3://runs/a", {"AWS_SESSION_TOKEN": "{secret}"}),
        ("s3://runs/a", {"AWS_ACCESS_KEY_ID": "", "AWS_CONFIG_FILE": "{broken}"}),
        ("az://runs/a", {"AZURE_STORAGE_ENDPOINT": "http://{host}/me?sv=1&sig={secret}"}),
        (
            "az://runs/a",
            {"AZURE_STORAGE_ACCOUNT_KEY": None, "AZURE_STORAGE_SAS_TOKEN": "sv=1&sig={secret}"},
        ),
        ("az://runs/a", {"AZURE_STORAGE_ACCOUNT_KEY": "!{secret}"}),
        ("gs://runs/a", {"GOOGLE_SERVICE_ACCOUNT_KEY": '"{secret}"'}),
    ],
)
@pytest.mark.parametrize("fault", [403, "reset"])
def test_no_error_or_log_holds_a_credential(
    moto, impatient, monkeypatch, tmp_path, caplog, capsys, path, variables, fault
):
    monkeypatch.setattr(bucket_client, "_LOG_AFTER_SECS", 0)
    (tmp_path / "config").write_text(f"aws_secret_access_key = {SECRET}\n")
    with Proxy(moto.port) as proxy:
        proxy.fault = lambda request: fault
        fields = {"secret": SECRET, "host": f"127.0.0.1:{proxy.port}"}
        moto.use(monkeypatch, path[:2].replace("ht", "s3"), proxy.port)
        for name, value in variables.items():
            if value is None:
                monkeypatch.delenv(name)
            else:
                monkeypatch.setenv(name, value.format(**fields, broken=tmp_path / "config"))
        with pytest.raises((StorageError, ValueError)) as raised:
            jaxckpt.load(path.format(**fields))
        assert main(["ls", path.format(**fields), "--json"]) == 2
    said = [*traceback.format_exception(raised.value), caplog.text, *capsys.readouterr()]
    assert SECRET not in "".join(said)


@pytest.fixture
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def modes_in(path):
    return {stat.S_IMODE(each.stat().st_mode) for each in files_in(path)}


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("a.safetensors", jaxckpt.save, {}),
        pytest.param("a.safetensors", jaxckpt.save, {"storage": "gfile"}, marks=pytest.mark.slow),
        ("a", jaxckpt.save, {}),
        ("a.safetensors", jaxckpt.export, {}),
        ("a", jaxckpt.export, {"max_file_size": 3000}),
        ("a", jaxckpt.export, {"to": "jaxckpt"}),
        pytest.param("a", jaxckpt.export, {"to": "orbax"}, marks=pytest.mark.slow),
    ],
)
def test_what_is_replaced_keeps_its_mode(tmp_path, usual_umask, mode, name, write, options):
    path = tmp_path / name
    write(path, STATE, **options)
    if path.is_dir():
        path.chmod(0o750)
    for file in files_in(path):
        file.chmod(mode)
    write(path, {"w": np.zeros(300), "b": np.zeros(300)}, overwrite=True, **options)
    assert not jaxckpt.load(path)["w"].any() and modes_in(path) == {mode}
    assert path.is_file() or stat.S_IMODE(path.stat().st_mode) == 0o750


def test_a_step_that_is_saved_again_keeps_its_mode(tmp_path, usual_umask):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, STATE)
        checkpointer.wait()
        for file in files_in(tmp_path / "step_00000001"):
            file.chmod(0o600)
        checkpointer.save(1, {"w": np.zeros(300), "b": np.zeros(300)}, overwrite=True)
    assert modes_in(tmp_path / "step_00000001") == {0o600}


def test_a_private_file_is_private_while_it_is_replaced(tmp_path, usual_umask, monkeypatch):
    jaxckpt.save(tmp_path / "a.safetensors", STATE)
    (tmp_path / "a.safetensors").chmod(0o600)
    seen = set()
    monkeypatch.setattr(local, "sync_descriptor", lambda _: seen.update(modes_in(tmp_path)))
    jaxckpt.save(tmp_path / "a.safetensors", STATE, overwrite=True)
    assert seen == {0o600}
