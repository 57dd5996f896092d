"""Trains a small StyleGAN2-style GAN under pmap.

python -m experiments.gan --checkpoint_dir=runs/gan
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.app import UsageError
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict
from numpy.typing import NDArray

from experiments.batches import Batches
from experiments.checks import require_positive
from experiments.frechet import PixelFrechet
from experiments.images import DATA_HELP, load_images
from experiments.stylegan import Discriminator, Generator
from jaxckpt import runner
from jaxckpt.gan import GANState

Metrics = dict[str, jax.Array]


class GAN(runner.Experiment[GANState]):
    replicated = True
    best_metric = "pixel_pca_frechet"
    best_mode = "min"
    default_max_steps = 6000
    default_eval_interval = 500
    config_flags: ClassVar[Mapping[str, str]] = {"data": DATA_HELP}

    @staticmethod
    def default_config() -> ConfigDict:
        config = ConfigDict()
        config.data = ""
        config.image_size = 0  # 8 for the digits, as they come, and 16 for other data
        config.batch_size = 48  # over all hosts
        config.latent_size = 16
        config.width = 32  # the channels of a convolution
        config.learning_rate = 0.025
        config.r1_weight = 0.2
        config.pl_weight = 0.1
        config.regularize_every = 4  # steps between the R1 and path-length penalties
        config.ema_decay = 0.995
        config.eval_samples = 1024  # generated images for the distance
        return config

    def __init__(self, config: ConfigDict, *, seed: int, max_steps: int) -> None:
        super().__init__(config, seed=seed, max_steps=max_steps)
        size = config.image_size or (16 if config.data else 8)
        if size < 8 or size & (size - 1):
            raise UsageError(f"config.image_size must be 8, 16, 32, ..., not {size}")
        require_positive(config, "latent_size", "width", "regularize_every", "eval_samples")
        pixels = load_images(config.data, size).pixels
        self.image_shape = pixels.shape[1:]
        self.batches = Batches(pixels, config.batch_size, seed)
        some = np.random.default_rng(0).permutation(len(pixels))[:2048]
        self.distance = PixelFrechet(pixels[some] / 255)

        levels = size.bit_length() - 2
        widths = (config.width,) * (levels - 1) + (max(config.width // 2, 1),)
        self.generator = Generator(widths, channels=pixels.shape[-1])
        self.discriminator = Discriminator(widths)
        self.optimizer = optax.adam(config.learning_rate, b1=0.0, b2=0.99)
        self.update = jax.pmap(self._update, "batch", donate_argnums=0)
        self.generate = jax.jit(self.generator.apply)

    def init(self) -> GANState:
        def build(seed: jax.Array) -> GANState:
            g_key, d_key = jax.random.split(jax.random.key(seed, impl="rbg"))
            g = self.generator.init(g_key, jnp.zeros((1, self.config.latent_size)))
            d = self.discriminator.init(d_key, jnp.zeros((1, *self.image_shape)))
            return GANState.create(
                TrainState.create(apply_fn=self.generator.apply, params=g, tx=self.optimizer),
                TrainState.create(apply_fn=self.discriminator.apply, params=d, tx=self.optimizer),
            )

        state: GANState = jax.pmap(build, "batch")(_per_device(self.seed))
        return state

    def step(self, state: GANState, step: int) -> tuple[GANState, Metrics]:
        counters = _per_device([self.seed, step, self.batches.epoch(step + 1)])
        state, metrics = self.update(state, self.batches.at(step), counters)
        return state, metrics

    def evaluate(self, state: GANState) -> dict[str, float]:
        return {"pixel_pca_frechet": self.distance(self._sample(state, self.config.eval_samples))}

    def pictures(self, state: GANState) -> dict[str, NDArray[Any]]:
        return {"samples": self._sample(state, 128)}

    def _sample(self, state: GANState, count: int) -> NDArray[Any]:
        """Images from 0 to 1 by the averaged generator, always from the same latents."""
        params = jax.tree.map(lambda x: x.addressable_data(0)[0], state.ema_params)
        shape = (-(-count // 128), 128, self.config.latent_size)
        latents = np.random.default_rng(0).standard_normal(shape, np.float32)
        images = np.concatenate([self.generate(params, z) for z in latents])[:count]
        return np.asarray(images / 2 + 0.5).clip(0, 1)

    def _update(
        self, state: GANState, pixels: jax.Array, counters: jax.Array
    ) -> tuple[GANState, Metrics]:
        config = self.config
        seed, step, epoch = counters
        # Each step and each device has its own key, and none needs saving.
        key = jax.random.fold_in(jax.random.key(seed), step)
        z_key, noise_key = jax.random.split(jax.random.fold_in(key, jax.lax.axis_index("batch")))
        z = jax.random.normal(z_key, (len(pixels), config.latent_size))
        real = pixels / 127.5 - 1
        g, d = state.generator, state.discriminator

        def losses(g_params: Any, d_params: Any) -> tuple[jax.Array, jax.Array]:
            fake_score = d.apply_fn(d_params, g.apply_fn(g_params, z))
            real_score = d.apply_fn(d_params, real)
            d_loss = jax.nn.softplus(fake_score) + jax.nn.softplus(-real_score)
            return jax.nn.softplus(-fake_score).mean(), d_loss.mean()

        def penalties(g_params: Any, d_params: Any) -> tuple[jax.Array, jax.Array]:
            slopes = jax.grad(lambda x: d.apply_fn(d_params, x).sum())(real)
            r1 = (slopes**2).sum(axis=(1, 2, 3)).mean() / 2
            lengths = _path_lengths(g.apply_fn, g_params, z, noise_key)
            pl = ((lengths - state.pl_mean) ** 2).mean()
            total = config.r1_weight * r1 + config.pl_weight * pl
            return total * config.regularize_every, lengths

        def regularize() -> tuple[Any, jax.Array]:
            grads, lengths = jax.grad(penalties, (0, 1), has_aux=True)(g.params, d.params)
            return grads, state.update_pl_mean(lengths).pl_mean

        def skip() -> tuple[Any, jax.Array]:
            return jax.tree.map(jnp.zeros_like, (g.params, d.params)), state.pl_mean

        g_loss, g_grads = jax.value_and_grad(lambda p: losses(p, d.params)[0])(g.params)
        d_loss, d_grads = jax.value_and_grad(lambda p: losses(g.params, p)[1])(d.params)
        # The penalties need second derivatives, so they run on some steps only, with more weight.
        extra, pl_mean = jax.lax.cond(step % config.regularize_every == 0, regularize, skip)
        grads = jax.tree.map(jnp.add, (g_grads, d_grads), extra)
        metrics = {"g_loss": g_loss, "d_loss": d_loss, "pl_mean": pl_mean}
        # As one vector, because CPU hosts would exchange each array separately.
        flat, unravel = ravel_pytree((grads, metrics))
        (g_grads, d_grads), metrics = unravel(jax.lax.pmean(flat, "batch"))

        state = state.replace(
            generator=g.apply_gradients(grads=g_grads),
            discriminator=d.apply_gradients(grads=d_grads),
            pl_mean=metrics["pl_mean"],
            epoch=epoch.astype(jnp.int32),
        )
        # The average is short at first, so that it soon forgets the random start.
        return state.update_ema(jnp.minimum(config.ema_decay, step / (step + 10))), metrics


def _path_lengths(apply: Callable[..., Any], params: Any, z: jax.Array, key: jax.Array) -> Any:
    """How far each image moves, along a random direction, when its style does."""
    styles = apply(params, z, method="to_styles")
    images, pull_back = jax.vjp(lambda w: apply(params, w, method="from_styles"), styles)
    (slopes,) = pull_back(jax.random.normal(key, images.shape) / images.shape[1])
    return jnp.sqrt((slopes**2).sum(axis=-1) + 1e-8)


def _per_device(value: Any) -> NDArray[np.uint32]:
    return np.array([value] * jax.local_device_count(), np.uint32)


if __name__ == "__main__":
    runner.main(GAN)
