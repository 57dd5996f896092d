"""The training state of a StyleGAN2-style GAN, as one pytree."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from flax.training.train_state import TrainState
from jax.typing import ArrayLike

__all__ = ["GANState"]


class GANState(struct.PyTreeNode):
    """Both networks, the generator's moving average, the mean path length and the epoch.

    Under `pmap`, replicate it as a whole and save it with `replicated=True`. The methods are pure,
    and work inside `jit` and `pmap`.
    """

    generator: TrainState
    discriminator: TrainState
    ema_params: Any
    pl_mean: jax.Array
    epoch: jax.Array

    @classmethod
    def create(cls, generator: TrainState, discriminator: TrainState) -> Self:
        """The state of a new run: the average starts at the generator's parameters."""
        return cls(
            generator=generator,
            discriminator=discriminator,
            # A copy, because one buffer cannot be donated twice.
            ema_params=jax.tree.map(jnp.copy, generator.params),
            pl_mean=jnp.zeros((), jnp.float32),
            epoch=jnp.zeros((), jnp.int32),
        )

    def update_ema(self, decay: ArrayLike = 0.999) -> Self:
        """Sets `ema_params` to `decay * ema_params + (1 - decay) * generator.params`."""
        average = jax.tree.map(
            lambda old, new: _blend(old, new, decay), self.ema_params, self.generator.params
        )
        return self.replace(ema_params=average)

    def update_pl_mean(
        self, path_lengths: ArrayLike, decay: ArrayLike = 0.99, *, axis_name: str | None = None
    ) -> Self:
        """Moves `pl_mean` towards the mean of `path_lengths`, keeping `decay` of the old value.

        Under `pmap`, pass its `axis_name`: otherwise each device keeps a different mean, and a
        checkpoint holds only the first.
        """
        mean = jnp.mean(jax.lax.stop_gradient(path_lengths))
        if axis_name is not None:
            mean = jax.lax.pmean(mean, axis_name)
        return self.replace(pl_mean=_blend(self.pl_mean, mean, decay))


def _blend(old: jax.Array, new: jax.Array, decay: ArrayLike) -> jax.Array:
    # A float32 decay must not widen bfloat16 leaves, or the step would compile again.
    return jnp.asarray(decay * old + (1 - decay) * new, jnp.result_type(old))
