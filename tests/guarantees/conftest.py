import os

import pytest

from tests.guarantees.writes import Writes
from tests.storage.conftest import azurite, bucket, impatient, moto, proxy, seaweedfs, server

__all__ = ["azurite", "bucket", "impatient", "moto", "proxy", "seaweedfs", "server"]


@pytest.fixture(autouse=True)
def free_syncs(monkeypatch):
    """Thousands of saves wait for no disk here. `disk.Recording` still sees each sync."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def writes():
    with Writes() as writes:
        yield writes
