import gc

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster
from tests.support.models import make_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or every full collection would walk the millions of objects that torch and transformers have made."""
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports whatever outlives it as a leak


@pytest.fixture(scope="session")
def shared_cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.end_test()


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """A model with the fixture target's tokenizer and nothing else in common with it: a useless drafter."""
    return make_model(tmp_path_factory.mktemp("other"), seed=5)
