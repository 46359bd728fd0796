import functools
import gc
import random
import threading

import pytest
import torch
from hypothesis import settings

from orchestrator import openings
from tests.support.brake import Brake
from tests.support.cluster import Cluster
from tests.support.gate import Gate
from tests.support.models import make_model
from tests.support.towers import make_vision_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


# The files that take longest, or wait longest. They run first, so that no worker is left alone with one at the end.
SLOWEST = [
    "deploy/test_namespaces.py",
    "models/test_families.py",
    "faults/test_processes.py",
    "runners/test_parallel.py",
    "cli/test_commands.py",
    "training/test_training.py",
    "tests/test_real_models.py",
    "drafters/test_heads.py",
    "deploy/test_monitoring.py",
    "backends/test_host_memory.py",
    "orchestrator/test_load.py",
    "orchestrator/test_same_output.py",
    "tests/test_examples.py",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: ranks.get("/".join(item.path.parts[-2:]), len(ranks)))


def pytest_collection_finish():
    """Or every full collection would walk the millions of objects that torch and transformers have made."""
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports whatever outlives it as a leak


def seed_with(name):
    """Each test and fixture draws the same numbers in every run, whatever ran before it."""
    random.seed(name)
    torch.default_generator.manual_seed(random.getrandbits(48))


def pytest_fixture_setup(fixturedef):
    seed_with(fixturedef.argname)


def pytest_runtest_call(item):
    seed_with(item.originalname)


@pytest.fixture(autouse=True)
def repeatable_seeds(monkeypatch):
    """A request that brings no seed would otherwise meet EOS at once in one run of a few hundred."""
    monkeypatch.setattr(openings, "randbits", random.Random(0).getrandbits)


@pytest.fixture
def own_log(caplog):
    """For a test of all that is logged: without other tests' servers, or asyncio's reports on their garbage."""
    thread = threading.get_ident()
    with caplog.filtering(lambda record: record.thread == thread and record.name != "asyncio"):
        yield caplog


@pytest.fixture(scope="session")
def shared_cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.end_test()


@pytest.fixture
def gate(cluster):
    """Holds every stream of an orchestrator that has its `flags` after the first token, until it is opened."""
    gate = Gate()
    gate.flags = {"drafter": cluster.scripted(gate), "num_speculative_tokens": 1, "draft_timeout": 300}
    yield gate
    gate.opened.set()


@pytest.fixture
def brake(tmp_path, monkeypatch):
    """Holds every sequence on its target at 24 tokens, until it is released."""
    brake = Brake(tmp_path / "brake")
    brake.fit(monkeypatch.setattr)
    brake.stop_at(24)
    yield brake
    brake.release()


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """A model with the fixture target's tokenizer and nothing else in common with it: a useless drafter."""
    return make_model(tmp_path_factory.mktemp("other"), seed=5)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a tiny model that takes images, by its type."""
    return functools.cache(lambda name: make_vision_model(name, tmp_path_factory.mktemp(name)))
