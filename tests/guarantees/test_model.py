"""Random lives of one run, checked against a dictionary."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, CorruptError, Keep
from jaxckpt.format import names
from tests.guarantees import disk, runs
from tests.guarantees.runs import (
    files_of,
    flip_bit,
    partly_frozen,
    step_folder,
    warnings_heard,
)
from tests.support import assert_same

LEAVES = ("a", "b", "c")
HEADER_BYTES, LEAF_BYTES = 4096, 1200


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.folder = self.root / "run"
        self.model = {}  # Each step's version.
        self.harmed = set()  # The versions with a damaged file.
        self.spared = None  # A harmed version that this job resumed, and so does not count.
        self.orphans = []  # The files whose manifest was lost.
        self.version = 0
        self.ckpt = None
        self.frozen = set(LEAVES)
        self.leaves = {
            0: dict.fromkeys(LEAVES, 0)
        }  # For each version, when each leaf last changed.
        self.cleanup = contextlib.ExitStack()
        self.cleanup.enter_context(partly_frozen())

    def state_of(self, version):
        changes = self.leaves[version].items()
        leaves = {name: np.full(300, 1000 * at + ord(name), "f4") for name, at in changes}
        return {"base": runs.state_of(version), "leaves": leaves}

    def version_of(self, state):
        version = runs.version_of(state["base"])
        assert_same(state["leaves"], self.state_of(version)["leaves"])
        return version

    def teardown(self):
        if self.ckpt:
            self.ckpt.close()
        shutil.rmtree(self.root)
        self.cleanup.close()

    @initialize(last=st.sampled_from([2, 3, None, 1]))
    def start(self, last):
        self.last = last
        self.restart()

    @rule(leaf=st.sampled_from(LEAVES))
    def freeze_or_thaw(self, leaf):
        self.frozen ^= {leaf}

    @rule(saves=st.integers(2, 5))
    def train(self, saves):
        for _ in range(saves):
            self.save(1, None)

    @rule()
    def restart(self):
        if self.ckpt:
            self.ckpt.close()
        self.ckpt = Checkpointer(self.folder, keep=Keep(last=self.last))
        sound = [step for step in self.model if self.is_whole(step)]
        if (self.model or self.orphans) and not sound:
            with warnings_heard(), pytest.raises(CorruptError if self.model else ConflictError):
                self.ckpt.restore()
            shutil.rmtree(self.folder)
            self.model, self.orphans = {}, []
            return self.restart()
        with warnings_heard() as heard:
            state, step = self.ckpt.resume(self.state_of(0))
        assert (step, self.version_of(state)) == (
            (max(sound), self.model[step]) if sound else (0, 0)
        )
        self.spared = self.model[step] if self.model.get(step) in self.harmed else None
        has_met_damage = bool(self.spared) or any(each > step for each in self.model)
        assert any("is damaged" in line for line in heard) == has_met_damage
        self.model = {each: version for each, version in self.model.items() if each <= step}
        return None

    @rule(ahead=st.integers(0, 3), crash=st.none() | st.integers(0, 1000))
    def save(self, ahead, crash):
        step = max(self.model, default=1) + ahead
        self.version += 1
        thawed = dict.fromkeys(set(LEAVES) - self.frozen, self.version)
        self.leaves[self.version] = self.leaves[self.version - 1] | thawed
        after = self.model | {step: self.version}
        if self.last:
            counted = [each for each in sorted(after) if after[each] != self.spared]
            after = {each: after[each] for each in after if each not in counted[: -self.last]}

        def act():
            self.ckpt.save(step, self.state_of(self.version), overwrite=ahead == 0)
            self.ckpt.wait()
            files = [f for each in self.ckpt.steps()[-2:] for f in self.array_files(each)]
            assert len({file.stat().st_ino for file in files}) == len(files) or ahead == 0

        self.change(act, after, crash)

    @precondition(lambda self: len(self.model) > 1)
    @rule(data=st.data(), crash=st.none() | st.integers(0, 1000))
    def rewind(self, data, crash):
        step = data.draw(st.sampled_from(sorted(self.model)))
        if self.model[step] not in self.harmed:
            after = {each: version for each, version in self.model.items() if each <= step}
            self.change(lambda: self.ckpt.rewind(step), after, crash)

    @precondition(lambda self: len(self.model) > 1)
    @rule()
    def save_an_old_step(self):
        with pytest.raises(ConflictError, match="rewind"):
            self.ckpt.save(min(self.model), self.state_of(0))
            self.ckpt.wait()

    @precondition(lambda self: self.model)
    @rule(data=st.data(), harm=st.sampled_from(["flip", "cut", "delete", "lose the manifest"]))
    def damage(self, data, harm):
        step = data.draw(st.sampled_from(sorted(self.model)))
        if self.model[step] in self.harmed:
            return
        file = data.draw(st.sampled_from(self.array_files(step)))
        for other in self.model if harm in ("flip", "cut") else ():
            if any(map(file.samefile, self.array_files(other))):
                self.harmed.add(self.model[other])
        self.harmed.add(self.model[step])
        if harm == "flip":
            flip_bit(file)
        elif harm == "cut":
            file.write_bytes(file.read_bytes()[:-1])
        elif harm == "delete":
            file.unlink()
        else:
            # A crash may have left the step's mark.
            for mark in step_folder(self.folder, step).glob("in-flight-*"):
                if names.token_in(mark.name) in file.name:
                    mark.unlink()
            self.orphans += self.array_files(step)
            (step_folder(self.folder, step) / names.MANIFEST).unlink()
            del self.model[step]
        self.restart()

    def array_files(self, step):
        files = (
            step_folder(self.folder, step) / n for n in files_of(step_folder(self.folder, step))
        )
        return sorted(file for file in files if file.exists())

    def change(self, act, after, crash):
        if crash is None:
            act()
            self.model = after
            return
        with disk.Recording(self.root) as recording:
            act()
        self.ckpt.close()
        images = list(recording.kills | recording.power_cuts)
        shutil.rmtree(self.root)
        disk.lay_out(images[crash % len(images)], self.root)
        found = self.on_disk()
        # Each step is as before or as after, and what is in both is never gone.
        for step in {*self.model, *after, *found}:
            assert found.get(step) in (self.model.get(step), after.get(step))
        if self.model and max(after) >= max(self.model):
            assert max(found) >= max(self.model)
        self.model = found
        self.restart()

    def on_disk(self):
        steps = jaxckpt.steps(self.folder)
        return {step: jaxckpt.load(self.folder, step=step, only="base/version") for step in steps}

    def is_whole(self, step):
        """A harmed step is whole while each of its arrays is in its files or another folder's."""
        version, own = self.model[step], step_folder(self.folder, step)
        if version not in self.harmed:
            return True
        copies = set()
        for manifest in self.folder.glob("*/manifest*.json"):
            if manifest.parent == own and manifest.name != names.MANIFEST:
                continue
            token = json.loads(manifest.read_bytes())["token"]
            for file in manifest.parent.glob(f"arrays-{token}-*"):
                data = file.read_bytes()[HEADER_BYTES:]
                if len(data) % LEAF_BYTES == 0:  # A file that is cut short is not read at all.
                    starts = range(0, len(data), LEAF_BYTES)
                    copies.update(data[start : start + LEAF_BYTES] for start in starts)
        leaves = jax.tree.leaves(self.state_of(version))
        return all(leaf.tobytes() in copies for leaf in leaves if isinstance(leaf, np.ndarray))

    @invariant()
    def the_folder_matches_the_model(self):
        assert jaxckpt.steps(self.folder) == sorted(self.model)
        assert all(file.exists() for file in self.orphans)
        for step, version in self.model.items():
            if self.is_whole(step):
                assert self.version_of(jaxckpt.load(self.folder, step=step)) == version
            else:
                with pytest.raises(CorruptError):
                    jaxckpt.load(self.folder, step=step)
        assert self.ckpt.steps() == sorted(self.model)


TestRun = pytest.mark.slow(Run.TestCase)
# Shrinking a failure would take longer than the test may.
TestRun.settings = settings(max_examples=20, stateful_step_count=20, phases=[Phase.generate])
