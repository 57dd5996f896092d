"""Pytrees to named leaves and back."""
