"""A service fits the memory and the cores that it has."""

import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import proclimits
import psutil
import pytest

from draftwire.engine.backends import devices, host_memory
from draftwire.engine.backends.devices import usable_cores
from draftwire.engine.backends.host_memory import free_memory
from draftwire.errors import ConfigError
from tests.support import cgroups
from tests.support.cluster import target_load
from tests.support.models import make_model
from tests.support.processes import command, serving
from tests.support.runners import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")

MIB = 1 << 20
WORKING = 161 * MIB  # what a service keeps for its passes, under default flags
TOKEN_BYTES = MIB // 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It is quick to run, has 8 MiB of weights, and takes TOKEN_BYTES of cache for each token."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 1024}
    return make_model(tmp_path_factory.mktemp("wide"), hidden_size=8, num_hidden_layers=8, intermediate_size=8, **heads)


@pytest.fixture
def container(tmp_path, monkeypatch):
    def show(limit, version=2, cpus=None):
        cgroup = cgroups.Cgroup(tmp_path, version, limit, cpus)
        cgroup.show(monkeypatch.setattr)
        return cgroup

    monkeypatch.setattr(host_memory, "_READING_SECONDS", 0)
    yield show
    proclimits.clear_cache()


def ask(client, number, length=48):
    """Prompts with different numbers share no prefix."""
    return client.complete([number, *range(1, length)], seed=number, max_tokens=4, ignore_eos=True)


def test_prompts_worth_three_times_the_limit_stay_within_it_and_get_the_same_tokens(cluster, model, tmp_path):
    arguments = "serve", f"--model={model}", "--listen=127.0.0.1:0", "--device=cpu"
    limited = "-P", cgroups.__file__, tmp_path, 550 * MIB, *command("draftwire-target", *arguments)
    with serving(tmp_path / "log", "python", *limited) as (process, address):
        limit, client = int((tmp_path / "memory.max").read_text()), cluster.client(address)
        prompts = 3 * limit // (64 * TOKEN_BYTES) + 1
        tokens = [ask(client, number, 64).token_ids for number in range(prompts)]
        peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    assert int(peak[1]) << 10 < limit
    assert re.search(r"the cache holds up to \d+ tokens .* container's limit", (tmp_path / "log").read_text())
    unlimited = cluster.client(cluster.target(model, private=True))
    assert tokens[-3:] == [ask(unlimited, number, 64).token_ids for number in range(prompts - 3, prompts)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limits_are_read_and_cached_files_count_as_free(container, monkeypatch, version):
    container(512 * MIB, version, cpus=1.5).use(100 * MIB, files=400 * MIB)
    monkeypatch.setattr(devices, "physical_cores", lambda: 8)
    assert (free_memory().bytes, free_memory().within) == (412 * MIB, "the container's limit of 512 MiB")
    assert usable_cores() == 1


def test_a_target_and_a_drafter_together_take_what_the_host_has_free(model, monkeypatch, caplog):
    host = psutil.virtual_memory()._replace(total=8 << 30, available=WORKING + 640 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    with caplog.at_level(logging.INFO, "draftwire"):
        services = [load(model, None, 64, drafter=drafter, device="cpu") for drafter in (False, True)]
    assert [each.runner.total_slots * TOKEN_BYTES for each in services] == [480 * MIB, 160 * MIB]
    assert "960 tokens in 480 MiB, of the 801 MiB that the weights leave free within the host's 8.00 GiB" in caplog.text


def test_the_cache_stops_growing_while_a_neighbour_has_the_memory(cluster, container, model):
    cgroup = container(2048 * MIB)
    target = cluster.target(model, private=True)
    client = cluster.client(target)
    first = ask(client, 0).token_ids
    assert target_load(target).cache_tokens > 2000 and ask(client, 0).finish.usage.cached_tokens

    cgroup.use(2048 * MIB - WORKING)
    before = psutil.Process().memory_info().rss
    with ThreadPoolExecutor(8) as threads:
        squeezed = [each.token_ids for each in threads.map(lambda number: ask(client, number), range(1, 9))]
    assert psutil.Process().memory_info().rss - before < 4 * 48 * TOKEN_BYTES
    again = ask(client, 0)
    assert again.token_ids == first and not again.finish.usage.cached_tokens
    assert len(ask(client, 9, length=100).token_ids) == 4  # a sequence that is alone may pass the ceiling

    cgroup.use(0)
    assert [ask(client, number).token_ids for number in range(1, 9)] == squeezed
    assert ask(client, 1).finish.usage.cached_tokens


@pytest.mark.parametrize("runner", ["cpu", "torch", "transformers"])
def test_a_model_that_cannot_fit_is_refused_with_both_figures(container, model, runner):
    cgroup = container(512 * MIB)
    cgroup.use(348 * MIB)
    with pytest.raises(ConfigError, match=r"needs 169 MiB .* but 164 MiB is free within the container's limit of 512"):
        load(model, device="cpu", runner=runner)
    cgroup.use(300 * MIB)
    with pytest.raises(ConfigError, match=r"cache of 128 tokens needs 233 MiB .* 212 MiB is free .* --max-model-len"):
        load(model, device="cpu", runner=runner)
    assert load(model, longest=64, device="cpu", runner=runner).info.max_model_len == 64
