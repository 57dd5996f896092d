"""PyTorch's tensors as lazy arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxckpt.arrays.boxes import Box, box_index
from jaxckpt.arrays.kinds import torch_to_numpy
from jaxckpt.arrays.lazy import Arrivals, LazyArray
from jaxckpt.buffers import Array


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class TorchArray(LazyArray):
    tensor: Any

    def view(self, box: Box | None) -> Array | None:
        is_on_host = self.tensor.device.type == "cpu"
        return torch_to_numpy(self.tensor[box_index(box or ())], self) if is_on_host else None

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        for number, (array, box) in enumerate(requests):
            part = array.tensor[box_index(box or ())].detach().to("cpu", copy=True)
            yield number, torch_to_numpy(part, array)
