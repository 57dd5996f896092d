"""A small decoder-only transformer over bytes, in Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx

_BYTES = 256
_NORMAL = nnx.initializers.normal(0.02)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.attention_in = nnx.Linear(width, 3 * width, kernel_init=_NORMAL, rngs=rngs)
        self.attention_out = nnx.Linear(width, width, kernel_init=_NORMAL, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.mlp_in = nnx.Linear(width, 4 * width, kernel_init=_NORMAL, rngs=rngs)
        self.mlp_out = nnx.Linear(4 * width, width, kernel_init=_NORMAL, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        mixed = self.attention_in(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        queries, keys, values = jnp.unstack(mixed, axis=2)
        attended = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        x += self.attention_out(attended.reshape(x.shape))
        return x + self.mlp_out(nnx.gelu(self.mlp_in(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(
        self, *, width: int, layers: int, heads: int, context: int, rngs: nnx.Rngs
    ) -> None:
        self.tokens = nnx.Embed(_BYTES, width, embedding_init=_NORMAL, rngs=rngs)
        self.positions = nnx.Param(_NORMAL(rngs.params(), (context, width)))
        self.blocks = nnx.Sequential(*(Block(width, heads, rngs) for _ in range(layers)))
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """For each position, the logits of the byte that follows."""
        x = self.tokens(tokens) + self.positions[...]
        return self.tokens.attend(self.norm(self.blocks(x)))
