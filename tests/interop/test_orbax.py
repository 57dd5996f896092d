import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.arrays.lazy import Request
from jaxckpt.arrays.lazy import read as read_lazily
from jaxckpt.errors import CorruptError
from jaxckpt.interop.zarr import ZarrArray
from jaxckpt.interop.zarr_chunks import OcdbtStore
from jaxckpt.storage import locate
from tests.interop.reading import CORPUS, LFS, SAMPLES, assert_same, opened, read

PARAMS = {
    "dense": {"kernel": np.arange(6, dtype="f4").reshape(2, 3), "bias": np.zeros(3, jnp.bfloat16)}
}
TABLE = np.arange(8 * 600, dtype="f4").reshape(8, 600) ** 0.5
STACKS = pytest.mark.parametrize("stack", ["jax0.4.18", "jax0.4.35"])


@pytest.fixture(scope="module")
def ocp():
    import orbax.checkpoint

    return orbax.checkpoint


@pytest.fixture(scope="module")
def v1():
    from orbax.checkpoint import v1

    if not hasattr(v1, "save"):
        pytest.skip("needs the finished form of Orbax's newer interface")
    return v1


@pytest.mark.parametrize("name", ["jax0.4.18/item", "jax0.4.35/item", "jax0.4.35/zarr3_item"])
def test_items_of_older_versions_open(name):
    tree = read(SAMPLES / name)
    assert_same(tree["params"], PARAMS)
    assert_same(tree["host"], np.arange(3))
    assert (tree["lr"], tree["name"], tree["list"][0]) == (0.5, "run", 1)


@STACKS
def test_what_flax_saved_through_orbax_opens(stack):
    tree = read(SAMPLES / stack / "flax/checkpoint_5")
    assert_same(tree["params"], PARAMS)
    assert tree["step"] == 1


@STACKS
def test_a_step_with_several_items_is_a_dict_of_them(stack):
    step = SAMPLES / stack / "manager/step_7"
    assert_same(read(step), {"state": {"params": PARAMS}, "extra": {"epoch": 2}})
    assert_same(read(step / "state"), {"params": PARAMS})
    with opened(step) as checkpoint:
        assert (checkpoint.step, checkpoint.metrics) == (7, {"loss": 0.25})


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_sharded_arrays_open_whole_and_in_part(tmp_path, ocp, use_ocdbt, use_zarr3):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    plain = {"n": 3, "x": 0.5, "yes": True, "name": "a", "none": None, "empty": {}, "a/b": TABLE}
    plain |= {"scalar": np.float32(2), "list": [np.zeros(2, "i1"), []], "zeros": np.zeros(4)}
    small = {t: np.arange(4).astype(t) for t in ("bool", "int4", "float8_e4m3fn", "complex64")}
    table = jax.device_put(TABLE, NamedSharding(mesh, PartitionSpec("x", "y")))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    path = tmp_path / "é [1] 100%"
    ocp.Checkpointer(handler).save(tmp_path / "a", {**plain, **small, "table": table})
    (tmp_path / "a").rename(path)
    assert_same(read(path), {**plain, **small, "table": TABLE})
    with opened(path) as checkpoint:
        part = dict(read_lazily([Request(checkpoint.tree["table"], ((3, 6), (290, 310)))]))
    assert_same(part[0], TABLE[3:6, 290:310])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("saved_as", [(), ("x",), (None, "x")])
def test_a_chunk_is_decoded_once_for_all_devices(tmp_path, ocp, monkeypatch, saved_as, dtype):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    table = jax.device_put(TABLE, NamedSharding(mesh, PartitionSpec(*saved_as)))
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(tmp_path / "a", {"table": table})
    decoded, decode = [], ZarrArray._decode

    def counted(array, key, *others):
        decoded.append(key)
        decode(array, key, *others)

    monkeypatch.setattr(ZarrArray, "_decode", counted)
    monkeypatch.setattr("jaxckpt.transforms.cast.BATCH_SIZE", 100)
    sharding = NamedSharding(mesh, PartitionSpec(("x", "y")))
    like = {"table": jax.ShapeDtypeStruct(TABLE.shape, dtype, sharding=sharding)}
    loaded = jaxckpt.load(tmp_path / "a", like, dtypes="template")
    assert_same(np.asarray(loaded["table"]), TABLE.astype(dtype))
    assert 0 < len(decoded) == len(set(decoded))


@pytest.mark.parametrize("has_step_metadata", [True, False])
def test_an_empty_or_missing_custom_item_is_no_damage(tmp_path, ocp, has_step_metadata):
    class JsonLinesHandler(ocp.CheckpointHandler):
        def save(self, directory, args):
            pass

        def restore(self, directory, args=None):
            pass

    @ocp.args.register_with_handler(JsonLinesHandler, for_save=True, for_restore=True)
    @dataclasses.dataclass
    class Nothing(ocp.args.CheckpointArgs):
        pass

    with ocp.CheckpointManager(tmp_path) as manager:
        state = ocp.args.PyTreeSave({"table": TABLE})
        manager.save(7, args=ocp.args.Composite(state=state, dataset=Nothing()))
    if not has_step_metadata:
        (tmp_path / "7/_CHECKPOINT_METADATA").unlink()
    like = {"state": {"table": TABLE * 0}}
    assert_same(jaxckpt.load(tmp_path, like), {"state": {"table": TABLE}})
    if has_step_metadata:
        shutil.rmtree(tmp_path / "7/dataset")
        assert_same(jaxckpt.load(tmp_path, like), {"state": {"table": TABLE}})


@pytest.mark.parametrize("name", ["orbax-0.2.3/3", "orbax-new/2"])
def test_folders_that_a_user_added_change_nothing(tmp_path, name):
    step = shutil.copytree(CORPUS / name, tmp_path / "3")
    expected = read(step)
    for folder in ("empty", "samples_64/seed/0", "notes"):
        (step / folder).mkdir(parents=True)
    (step / "notes/todo.json").write_text("not JSON")
    assert_same(read(step), expected)
    assert jaxckpt.info(tmp_path).step == 3


def test_a_step_of_todays_manager_opens(tmp_path, ocp):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        items = ocp.args.Composite(
            state=ocp.args.StandardSave({"key": jax.random.key(1, impl="rbg")}),
            config=ocp.args.JsonSave({"width": [1, 2]}),
            table=ocp.args.ArraySave(TABLE),
            rng=ocp.args.JaxRandomKeySave(jax.random.key(3)),
        )
        manager.save(3, args=items, metrics={"loss": 1.5}, custom_metadata={"run": "a"})
    key = np.asarray(jax.random.key_data(jax.random.key(1, impl="rbg")))
    expected = {"state": {"key": key}, "config": {"width": [1, 2]}, "table": TABLE}
    assert_same(read(tmp_path / "3"), {**expected, "rng": np.array([0, 3], "u4")})
    with opened(tmp_path / "3") as checkpoint:
        assert (checkpoint.tree["state"]["key"].key_impl, checkpoint.tree["rng"].key_impl) == (
            "rbg",
            "threefry2x32",
        )
        assert (checkpoint.metrics, checkpoint.metadata) == ({"loss": 1.5}, {"run": "a"})


def test_what_the_newer_interface_saved_opens(tmp_path, v1):
    v1.save(tmp_path / "a", {"table": TABLE, "n": 2, "x": 0.5, "name": "a"})
    assert_same(read(tmp_path / "a"), {"table": TABLE, "n": 2, "x": 0.5, "name": "a"})


def test_a_tree_that_is_one_array_opens(tmp_path, v1):
    v1.save(tmp_path / "a", TABLE)
    assert_same(read(tmp_path / "a"), TABLE)


class Stateless:
    async def save(self, directory):
        async def write():
            await directory.await_creation()

        return write()

    async def load(self, directory):
        raise NotImplementedError


def test_the_items_of_the_newer_interface_open_without_their_descriptor(tmp_path, v1):
    step, items = tmp_path / "a", {"state": {"table": TABLE}, "config": {"name": "a"}}
    v1.save_checkpointables(step, {**items, "reader": Stateless()})
    about = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    about["item_handlers"]["descriptor"] = "handlers.descriptor_handler.DescriptorHandler"
    (step / "_CHECKPOINT_METADATA").write_text(json.dumps(about))
    assert_same(jaxckpt.load(step, skip="reader"), items)
    assert_same(jaxckpt.load(step, {"table": TABLE * 0}, only="state"), items["state"])

    shutil.rmtree(step / "config")
    with pytest.raises(CorruptError, match=r"\['config'\] are missing"):
        jaxckpt.load(step)
    (step / "_CHECKPOINT_DELETION").write_text(json.dumps({"checkpointable_name": "config"}))
    assert jaxckpt.load(step).keys() == {"state", "reader"}


def test_a_run_of_the_newer_checkpointer_means_its_last_finished_step(tmp_path, v1):
    with v1.training.Checkpointer(tmp_path, custom_metadata={"run": "a"}) as checkpointer:
        for step in (2, 10):
            checkpointer.save(step, {"table": TABLE * step}, metrics={"loss": 1 / step})
    shutil.copytree(tmp_path / "2", tmp_path / "20.partial_save")
    assert_same(jaxckpt.load(tmp_path), {"table": TABLE * 10})
    assert (jaxckpt.info(tmp_path).step, jaxckpt.info(tmp_path).metrics) == (10, {"loss": 0.1})


@pytest.mark.parametrize("name", ["orbax-0.2.3/3", "orbax-new/2"])
def test_a_git_lfs_pointer_for_any_file_is_named(tmp_path, name):
    step = shutil.copytree(CORPUS / name, tmp_path / "3")
    expected, refused = read(step), 0
    for file in sorted(path for path in step.rglob("*") if path.is_file()):
        data = file.read_bytes()
        file.write_bytes(LFS)
        try:
            assert_same(read(step), expected)
        except CorruptError as error:
            assert f"{file} is a Git LFS pointer" in str(error)
            with pytest.raises(CorruptError, match="git lfs pull"):
                jaxckpt.load(tmp_path)
            refused += 1
        file.write_bytes(data)
    assert refused >= 3


def test_an_index_of_several_levels_is_followed(tmp_path):
    config = {"max_decoded_node_bytes": 300, "max_inline_value_bytes": 2}
    spec = {"driver": "ocdbt", "base": f"file://{tmp_path}/", "config": config}
    database = tensorstore.KvStore.open(spec).result()
    values = {f"params.layer{number}/0": str(number).encode() for number in range(200)}
    with tensorstore.Transaction() as transaction:
        for key, value in values.items():
            database.with_transaction(transaction)[key] = value
    store = OcdbtStore(locate(tmp_path))
    assert {key: store.get(key).read_bytes() for key in values} == values


@pytest.mark.parametrize("name", ["orbax-0.2.3/3", "orbax-new/2"])
@pytest.mark.parametrize("damage", ["deleted", "halved", "emptied"])
def test_a_lost_file_never_reads_as_other_values(tmp_path, name, damage):
    step = shutil.copytree(CORPUS / name, tmp_path / "3")
    expected, refused = read(step), 0
    for file in sorted(path for path in step.rglob("*") if path.is_file()):
        data = file.read_bytes()
        file.write_bytes(data[: len(data) // 2 if damage == "halved" else 0])
        if damage == "deleted":
            file.unlink()
        try:
            assert_same(read(step), expected)
        except CorruptError:
            refused += 1
        file.write_bytes(data)
    assert refused >= 3


def test_a_declared_size_is_checked_against_the_chunks(tmp_path):
    item = shutil.copytree(CORPUS / "orbax-0.2.3/3/default", tmp_path / "item")
    metadata = json.loads((item / "embedding/.zarray").read_text())
    huge = {"shape": [10**6, 10**6], "chunks": [10**6, 10**6]}
    (item / "embedding/.zarray").write_text(json.dumps(metadata | huge))
    with pytest.raises(CorruptError, match="too short"):
        read(item)
