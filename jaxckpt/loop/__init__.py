"""Decides when a training loop saves and when it stops.

A *capture* is a cheap record of what one call of `maybe_save` was given. The *last save* stores the
newest capture when the loop ends. A *rescue* is a last save that is made from another thread,
because a signal has come and the loop has stopped calling.
"""
