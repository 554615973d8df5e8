import pytest

from tests.null_gpu.launch import NullGpus


@pytest.fixture(scope="session")
def gpus(tmp_path_factory):
    made = NullGpus(tmp_path_factory.mktemp("null_gpu"))
    yield made
    made.close()
