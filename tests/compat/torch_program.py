"""A training loop on the bundle helper, with PyTorch."""

import torch

from jaxckpt.compat.bundle import load_ckpt_list, save_ckpt_list, set_seed
from tests.compat import programs
from tests.compat.bundle_program import Record


def new_parts():
    set_seed(3)
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedules = torch.optim.lr_scheduler
    return {
        "model": torch.nn.DataParallel(model),
        "optimizers": [None, optimizer],
        "scheduler_lrs": [schedules.MultiStepLR(optimizer, [2, 5, 50]), None],
        "scheduler_warmups": [schedules.LinearLR(optimizer, total_iters=7)],
        "stats": Record(step=0, loss=[]),
    }


def update(parts):
    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(parts["stats"].step))
    loss = ((parts["model"](x) - x[:, :2]) ** 2).mean()
    parts["optimizers"][1].zero_grad()
    loss.backward()
    for each in (parts["optimizers"][1], parts["scheduler_lrs"][0], parts["scheduler_warmups"][0]):
        each.step()
    parts["stats"].loss.append(loss.item())
    parts["stats"].step += 1


def train(folder, max_steps):
    parts = new_parts()
    load_ckpt_list(folder, **parts)
    while parts["stats"].step < max_steps:
        update(parts)
        save_ckpt_list(folder, **parts)
    return [each.numpy() for each in parts["model"].state_dict().values()], parts["stats"].loss


if __name__ == "__main__":
    programs.main(train)
