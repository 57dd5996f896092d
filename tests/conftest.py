"""Settings for the test process and every process that it starts."""

import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of processes would compile the package.
os.environ.pop("COLUMNS", None)  # readline exports it to xdist's workers, and output would wrap.
os.environ.update(
    JAX_NUM_CPU_DEVICES="4",
    # With fewer threads than this, processes that dispatch far ahead deadlock inside JAX.
    PJRT_NPROC="8",
    TF_CPP_MIN_LOG_LEVEL="2",
    EPATH_USE_TF="0",
    # No client may look for an address other than the loopback one that its test gives it.
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def accelerator():
    """CPU devices take a GPU's way. A TPU's differs from it only in how a save leaves a device."""
    from tests.support import as_accelerators

    with as_accelerators():
        yield


@pytest.fixture(params=["in place", "accelerator"])
def each_kind_of_device(request):
    if request.param == "accelerator":
        request.getfixturevalue("accelerator")


@pytest.fixture(params=["gpu", "tpu"])
def each_accelerator(request):
    from tests.support import as_accelerators

    with as_accelerators(request.param):
        yield request.param


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def each_platform(request):
    from tests.support import as_accelerators

    with as_accelerators(request.param):
        yield request.param
