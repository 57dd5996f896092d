"""Moves arrays between devices and the host."""
