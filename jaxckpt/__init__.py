"""Checkpoints for JAX and Flax training, on one host or a pod."""
