"""Real models' states."""

import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm_1, self.norm_2 = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm_1(x))
        return x + self.down(nnx.gelu(self.up(self.norm_2(x))))


def nnx_transformer_with_adam(layers, width):
    """Each layer has 16 weights, and so gives the state 48 leaves."""
    rngs = nnx.Rngs(0)
    blocks = [Block(width, rngs) for _ in range(layers)]
    model = nnx.Sequential(nnx.Embed(256, width, rngs=rngs), *blocks)
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)}
