"""Moves arrays between devices and the host.

A save uses these words:

- A *move* is a part of one shard, which one device is to send to the host.
- A *cut* is a copy of such a part on its device. JAX can only send a whole array.
- A *tile* is a cut whose shape depends only on its shard's, so that one program makes them all.
- A *parcel* is a shard or a cut that is ready to leave.
- A *wave* is a group of parcels whose copies to the host are started together.
- The *window* is the pinned host memory through which a GPU's waves pass.
"""
