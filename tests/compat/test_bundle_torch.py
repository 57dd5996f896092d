"""The bundle helper with real PyTorch."""

import pytest

from jaxckpt.compat import bundle
from tests.compat import programs

pytestmark = pytest.mark.ci


@pytest.fixture
def program():
    from tests.compat import torch_program

    return torch_program


def test_a_killed_program_resumes_to_the_same_bits(tmp_path, program):
    saved = programs.kill_once_saved(program.__name__, tmp_path / "a", tmp_path / "a")
    programs.assert_same_values(*(program.train(tmp_path / name, saved + 6) for name in "ab"))


def test_a_program_resumes_from_the_old_helpers_file(tmp_path, program):
    parts = program.new_parts()
    for _ in range(3):
        program.update(parts)
    old = {"model": parts.pop("model").module.state_dict(), "stats": parts.pop("stats").to_dict()}
    old |= {name: [each and each.state_dict() for each in items] for name, items in parts.items()}
    program.torch.save(old, tmp_path / "000003.pth.tar")
    resumed = program.train(tmp_path, 9)
    assert not (tmp_path / "step_00000003").exists()
    programs.assert_same_values(resumed, program.train(tmp_path / "whole", 9))


def test_weights_move_between_wrapped_plain_and_narrower_models(tmp_path, program):
    torch, trained = program.torch, program.new_parts()
    program.update(trained)
    bundle.save_ckpt(tmp_path / "run", trained["model"])
    torch.save(trained["model"].module.state_dict(), tmp_path / "weights.pt")
    for path in ("run", "weights.pt"):
        plain = bundle.load_model(tmp_path / path, program.new_parts()["model"].module.bfloat16())
        assert torch.equal(plain[0].weight, trained["model"].module[0].weight.bfloat16())
    assert bundle.is_multi_gpu(trained["model"]) and not bundle.is_multi_gpu(plain)


def test_the_small_functions_take_tensors(program):
    torch, model = program.torch, program.new_parts()["model"]
    model.module[0].requires_grad_(False)
    assert bundle.count_parameters(model) == 18
    sequences = [torch.ones(n, 2, requires_grad=True) for n in (1, 3)]
    padded = bundle.pad_sequence(sequences, padding_value=7)
    assert padded.requires_grad
    assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(sequences, padding_value=7))
