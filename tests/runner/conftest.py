import pytest

from tests.runner import jobs


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    return jobs.quick_compiles(tmp_path_factory.mktemp("compiled"))
