"""The training state of a StyleGAN2-style GAN, as one pytree."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from flax.training.train_state import TrainState
from jax.typing import ArrayLike

__all__ = ["GANState"]


class GANState(struct.PyTreeNode):
    """The state of a StyleGAN2-style GAN, as one pytree.

    Under `pmap`, replicate it as a whole and save it with `replicated=True`. The methods are pure,
    and work inside `jit` and `pmap`.

    Attributes:
        generator: Its parameters and optimizer.
        discriminator: Likewise.
        ema_params: The moving average of the generator's parameters.
        pl_mean: The moving average of the path length.
        epoch: The count of passes over the data.

    Example:
        >>> import jax.numpy as jnp, optax
        >>> from flax.training.train_state import TrainState
        >>> from jaxckpt.gan import GANState
        >>> net = TrainState.create(apply_fn=None, params=jnp.zeros(1), tx=optax.sgd(1))
        >>> import jaxckpt
        >>> jaxckpt.save("gan", GANState.create(net, net))
        >>> jaxckpt.load("gan", only="ema_params")
        array([0.], dtype=float32)
    """

    generator: TrainState
    discriminator: TrainState
    ema_params: Any
    pl_mean: jax.Array
    epoch: jax.Array

    @classmethod
    def create(cls, generator: TrainState, discriminator: TrainState) -> Self:
        """Makes the state of a new run.

        Args:
            generator: Its parameters are also the start of `ema_params`.
            discriminator: Its parameters and optimizer.

        Returns:
            The state, with `pl_mean` and `epoch` at 0.

        Example:
            >>> import jax.numpy as jnp, optax
            >>> from flax.training.train_state import TrainState
            >>> from jaxckpt.gan import GANState
            >>> net = TrainState.create(apply_fn=None, params=jnp.zeros(1), tx=optax.sgd(1))
            >>> int(GANState.create(net, net).epoch)
            0
        """
        return cls(
            generator=generator,
            discriminator=discriminator,
            # A copy, because one buffer cannot be donated twice.
            ema_params=jax.tree.map(jnp.copy, generator.params),
            pl_mean=jnp.zeros((), jnp.float32),
            epoch=jnp.zeros((), jnp.int32),
        )

    def update_ema(self, decay: ArrayLike = 0.999) -> Self:
        """Moves `ema_params` towards the generator's parameters.

        Args:
            decay: The share of the old average that stays.

        Returns:
            The new state.

        Example:
            >>> import jax.numpy as jnp, optax
            >>> from flax.training.train_state import TrainState
            >>> from jaxckpt.gan import GANState
            >>> net = TrainState.create(apply_fn=None, params=jnp.zeros(1), tx=optax.sgd(1))
            >>> state = GANState.create(net, net).replace(ema_params=jnp.ones(1))
            >>> state.update_ema(0.75).ema_params
            Array([0.75], dtype=float32)
        """
        average = jax.tree.map(
            lambda old, new: _blend(old, new, decay), self.ema_params, self.generator.params
        )
        return self.replace(ema_params=average)

    def update_pl_mean(
        self, path_lengths: ArrayLike, decay: ArrayLike = 0.99, *, axis_name: str | None = None
    ) -> Self:
        """Moves `pl_mean` towards the mean of a batch's path lengths.

        Args:
            path_lengths: One for each sample.
            decay: The share of the old value that stays.
            axis_name: That of `pmap`. Without it each device keeps a mean of its own.

        Returns:
            The new state.

        Example:
            >>> import jax.numpy as jnp, optax
            >>> from flax.training.train_state import TrainState
            >>> from jaxckpt.gan import GANState
            >>> net = TrainState.create(apply_fn=None, params=jnp.zeros(1), tx=optax.sgd(1))
            >>> float(GANState.create(net, net).update_pl_mean(jnp.array([2.0, 6.0]), 0.5).pl_mean)
            2.0
        """
        mean = jnp.mean(jax.lax.stop_gradient(path_lengths))
        if axis_name is not None:
            mean = jax.lax.pmean(mean, axis_name)
        return self.replace(pl_mean=_blend(self.pl_mean, mean, decay))


def _blend(old: jax.Array, new: jax.Array, decay: ArrayLike) -> jax.Array:
    # A float32 decay must not widen bfloat16 leaves, or the step would compile again.
    return jnp.asarray(decay * old + (1 - decay) * new, jnp.result_type(old))
