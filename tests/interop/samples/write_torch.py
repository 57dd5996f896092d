"""Writes the PyTorch samples: `python write_torch.py FOLDER`. See README.md."""

import argparse
import json
import os
import pickle
import sys

import torch

os.makedirs(sys.argv[1])
os.chdir(sys.argv[1])
grid = torch.arange(12.0).reshape(3, 4)
names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128"
tensors = {
    "dtypes": {name: torch.arange(3).to(getattr(torch, name)) for name in names.split()},
    "grid": grid,
    "tied": grid,
    "transposed": grid.T,
    "window": grid[1:, ::2],
    "expanded": grid[0].expand(2, 4),
    "scalar": grid[2, 3],
    "empty": torch.zeros(0, 3),
    "parameter": torch.nn.Parameter(grid + 1),
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "args": argparse.Namespace(lr=0.5, device=torch.device("cuda", 1), shape=grid.shape),
}
torch.save(tensors, "zip.pt")
torch.save(tensors, "protocol5.pt", pickle_protocol=5)
torch.save(tensors, "legacy.pt", _use_new_zipfile_serialization=False)
with open("plain.pkl", "wb") as file:
    pickle.dump(tensors, file)

newer = ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"]
torch.save({name: torch.arange(3).to(getattr(torch, name)) for name in newer}, "newer_dtypes.pt")
torch.save({"sparse": grid.to_sparse(), "meta": grid.to("meta")}, "unusual.pt")

model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())
model[0].weight.data, model[0].bias.data = grid.clone(), torch.ones(3)
torch.save(model, "module.pt")
torch.save(model, "module_legacy.pt", _use_new_zipfile_serialization=False)

os.makedirs("sharded")
files = {key: f"pytorch_model-0000{n}-of-00002.bin" for n, key in enumerate(model.state_dict(), 1)}
for key, name in files.items():
    torch.save({key: model.state_dict()[key]}, f"sharded/{name}")
with open("sharded/pytorch_model.bin.index.json", "w") as file:
    json.dump({"metadata": {"total_size": 60}, "weight_map": files}, file)
