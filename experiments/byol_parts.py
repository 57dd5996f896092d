"""The networks, augmentations and linear probe of `experiments.byol`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from numpy.typing import NDArray


def _normalize(x: jax.Array, train: bool) -> jax.Array:
    # The statistics are those of the whole batch, so the replicas stay equal.
    norm = nn.BatchNorm(use_running_average=not train, momentum=0.9, axis_name="batch")
    return nn.relu(norm(x))


class Encoder(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for scale, stride in ((1, 2), (2, 2), (2, 1)):
            x = nn.Conv(scale * self.width, (3, 3), stride, use_bias=False)(x)
            x = _normalize(x, train)
        return x.mean(axis=(1, 2))


class Head(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _normalize(nn.Dense(8 * self.width, use_bias=False)(x), train)
        return nn.Dense(self.width)(x)


class Network(nn.Module):
    """The online network has a predictor after its projector. The target network has none."""

    width: int
    online: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Encoder(self.width, name="encoder")(x, train)
        x = Head(self.width, name="projector")(x, train)
        return Head(self.width, name="predictor")(x, train) if self.online else x


def augment(key: jax.Array, image: jax.Array, flip: bool) -> jax.Array:
    """A random view of one image with values from 0 to 1: warped, relit and with noise."""
    key, noise_key = jax.random.split(key)
    turn, shear, zoom_y, zoom_x, down, right, gain, gamma, side = jax.random.uniform(
        key, (9,), minval=-1
    )
    cos, sin = jnp.cos(0.25 * turn), jnp.sin(0.25 * turn)
    mirror = jnp.sign(side) if flip else 1.0
    stretch = jnp.array([[1 + 0.15 * zoom_y, 0], [0.25 * shear, (1 + 0.25 * zoom_x) * mirror]])
    size = image.shape[0]
    centred = jnp.indices((size, size)).reshape(2, -1) - (size - 1) / 2
    source = jnp.array([[cos, -sin], [sin, cos]]) @ stretch @ centred
    source += (size - 1) / 2 + 0.12 * size * jnp.array([[down], [right]])

    def sample(channel: jax.Array) -> jax.Array:
        points = list(source.reshape(2, size, size))
        warped: jax.Array = jax.scipy.ndimage.map_coordinates(channel, points, order=1)
        return warped

    view = jax.vmap(sample, -1, -1)(image) ** jnp.exp(0.7 * gamma) * (1 + 0.3 * gain)
    return jnp.asarray(view + 0.1 * jax.random.normal(noise_key, view.shape))


def probe_accuracy(
    features: NDArray[Any],
    labels: NDArray[Any],
    held_out_features: NDArray[Any],
    held_out_labels: NDArray[Any],
) -> float:
    """Fits a logistic regression to standardised features, and scores it on the held-out ones."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not (np.isfinite(features).all() and np.isfinite(held_out_features).all()):
        return float("nan")
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    return float(probe.fit(features, labels).score(held_out_features, held_out_labels))
