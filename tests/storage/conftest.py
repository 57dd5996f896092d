import pytest

from jaxckpt.storage import bucket_client
from tests.storage import servers
from tests.storage.proxy import Proxy


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with servers.moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    with servers.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with servers.azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(
    params=[
        "moto",
        pytest.param("seaweedfs", marks=pytest.mark.ci),
        pytest.param("azurite", marks=pytest.mark.ci),
    ]
)
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def bucket(server, monkeypatch):
    """The path of a new bucket, which the environment now points to."""
    server.use(monkeypatch, server.scheme)
    return f"{server.scheme}://{server.new_bucket()}"


@pytest.fixture
def proxy(server, bucket, monkeypatch):
    """Stands between this process and `bucket`."""
    monkeypatch.setattr(bucket_client, "FIRST_PAUSE_SECS", 0.005)
    with Proxy(server.port) as proxy:
        server.use(monkeypatch, server.scheme, proxy.port)
        yield proxy


@pytest.fixture
def impatient(monkeypatch):
    """Gives up soon, for tests of failures that never pass."""
    monkeypatch.setattr(bucket_client, "PATIENCE_SECS", 0.2)
    monkeypatch.setattr(bucket_client, "FIRST_PATIENCE_SECS", 0.1)
    monkeypatch.setattr(bucket_client, "FIRST_PAUSE_SECS", 0.005)
