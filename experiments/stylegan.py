"""Small StyleGAN2-style networks (Karras et al., "Analyzing and Improving the Image Quality of
StyleGAN", 2020), without the per-pixel noise and the blur filters."""

import math

import jax
from flax import linen as nn


def _activate(x: jax.Array) -> jax.Array:
    return nn.leaky_relu(x, 0.2) * math.sqrt(2)


def _upsample(x: jax.Array) -> jax.Array:
    return x.repeat(2, axis=1).repeat(2, axis=2)


def _downsample(x: jax.Array) -> jax.Array:
    n, height, width, channels = x.shape
    return x.reshape(n, height // 2, 2, width // 2, 2, channels).mean(axis=(2, 4))


def _convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


class Dense(nn.Module):
    """Weights start at unit variance and are scaled on use, which equalises their learning rate."""

    features: int
    bias: float = 0.0
    rate: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.normal(1 / self.rate), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return (x @ kernel / math.sqrt(shape[0]) + bias) * self.rate + self.bias


class Conv(nn.Module):
    """A convolution. Given `w`, it is modulated by a style, and by default demodulated."""

    features: int
    size: int = 3
    demodulate: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, w: jax.Array | None = None) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.normal(1), shape)
        kernel /= math.sqrt(math.prod(shape[:3]))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if w is None:
            return _convolve(x, kernel) + bias
        # Scaling the activations equals scaling the kernel, and needs no kernel per image.
        style = Dense(x.shape[-1], bias=1.0, name="style")(w)
        x = _convolve(x * style[:, None, None], kernel)
        if self.demodulate:
            x *= jax.lax.rsqrt(style**2 @ (kernel**2).sum(axis=(0, 1)) + 1e-8)[:, None, None]
        return x + bias


class Mapping(nn.Module):
    @nn.compact
    def __call__(self, z: jax.Array) -> jax.Array:
        w = z * jax.lax.rsqrt((z**2).mean(axis=-1, keepdims=True) + 1e-8)
        for _ in range(2):
            w = _activate(Dense(z.shape[-1], rate=0.1)(w))
        return w


class Synthesis(nn.Module):
    widths: tuple[int, ...]
    channels: int

    @nn.compact
    def __call__(self, w: jax.Array) -> jax.Array:
        start = self.param("start", nn.initializers.normal(1), (1, 4, 4, self.widths[0]))
        x = _activate(Conv(self.widths[0])(start, w))
        for width in self.widths[1:]:
            x = _activate(Conv(width)(_upsample(x), w))
        return Conv(self.channels, size=1, demodulate=False)(x, w)


class Generator(nn.Module):
    """`widths` are the channels at 4 by 4 pixels, at 8 by 8, and so on up to the image's size."""

    widths: tuple[int, ...]
    channels: int

    def setup(self) -> None:
        self.mapping = Mapping()
        self.synthesis = Synthesis(self.widths, self.channels)

    def __call__(self, z: jax.Array) -> jax.Array:
        return self.synthesis(self.mapping(z))

    def to_styles(self, z: jax.Array) -> jax.Array:
        return self.mapping(z)

    def from_styles(self, w: jax.Array) -> jax.Array:
        return self.synthesis(w)


class Discriminator(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in reversed(self.widths[1:]):
            x = _downsample(_activate(Conv(width)(x)))
        x = _activate(Conv(self.widths[0])(x))
        x = _activate(Dense(2 * self.widths[0])(x.reshape(len(x), -1)))
        return Dense(1)(x)[:, 0]
