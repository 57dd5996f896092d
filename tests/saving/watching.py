"""Looks at what a save sends from the devices to the host."""

from jaxckpt.devices import sending


def watch_waves(monkeypatch, describe):
    """Returns a list that gets, for each wave of copies, `describe(array)` of all its arrays."""
    waves = []

    class Wave(sending._Wave):
        def __init__(self, parcels):
            waves.append([describe(parcel.array) for parcel in parcels])
            super().__init__(parcels)

    monkeypatch.setattr(sending, "_Wave", Wave)
    return waves
