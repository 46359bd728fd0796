import pytest

from tests.support.cluster import eventually, is_empty, target_load
from tests.support.service_calls import Verifying


@pytest.fixture
def target(cluster):
    """Whatever a test does, it must leave no cache behind."""
    yield (target := cluster.target(enable_prefix_caching=False))
    eventually(lambda: is_empty(target_load(target)))


@pytest.fixture
def call(target):
    with Verifying(target) as call:
        yield call
