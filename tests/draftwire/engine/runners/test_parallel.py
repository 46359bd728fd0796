"""Tensor parallelism, with real processes on gloo."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
import transformers

from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.families import parse_config
from draftwire.engine.runners.parallel.leader import repeat_step
from draftwire.engine.runners.parallel.shards import Shard, ShardBackend, ShardDecoder
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from tests.draftwire.engine.runners import two_ranks
from tests.support.cluster import eventually
from tests.support.families import MODELS, make_family
from tests.support.gguf_files import Type, make_original, write_gguf
from tests.support.models import FIXTURES, TARGET, load_runner, make_model, start_sequence
from tests.support.processes import command, is_gone, serving

TREE = "[[0], [1], [0, 0], [1, 0]]"
DEVICE = "cuda" if torch.cuda.device_count() > 1 else "cpu"
FLAGS = ["--listen=127.0.0.1:0", "--tensor-parallel-size=2", f"--device={DEVICE}", "--max-model-len=128"]
WITHOUT_UNPICKLING = """
from torch.distributed import distributed_c10d
from target_service.cli import main
del distributed_c10d._unpickler
main()
"""


def check_same_tokens(cluster, model, address, drafter):
    split = cluster.client(address, drafter, speculative_token_tree=TREE)
    whole = cluster.client(cluster.target(model, private=True, device="cpu"))
    prompt = [*range(120, 140), 261]  # ids on both ranks, and more than a page of them
    for options in ({"temperature": 0}, {"temperature": 1.5}, {"presence_penalty": 1}):
        ours, expected = (
            each.complete(prompt, seed=1, max_tokens=16, ignore_eos=True, **options) for each in (split, whole)
        )
        assert ours.token_ids == expected.token_ids and ours.finish.acceptance.draft_tokens


def test_two_ranks_with_one_kv_head_give_the_tokens_of_one_and_a_dead_rank_ends_the_service(cluster, tmp_path):
    odd = {"vocab_size": 263, "intermediate_size": 151, "attention_bias": True, "mlp_bias": True}
    model = make_model(tmp_path / "model", num_key_value_heads=1, tie_word_embeddings=True, **odd)
    with serving(tmp_path / "log", "draftwire-target", "serve", f"--model={model}", *FLAGS) as (leader, address):
        check_same_tokens(cluster, model, address, cluster.drafter(model, private=True))
        (follower,) = psutil.Process(leader.pid).children()
        follower.kill()
        assert leader.wait(120) == 1
    assert "so the service ends" in (tmp_path / "log").read_text()


def test_ranks_started_as_torchrun_does_share_plain_data_and_stop_cleanly(cluster, tmp_path, monkeypatch):
    # torchrun's agent keeps the store, and tells the ranks so.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    interfaces = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "NCCL_SOCKET_IFNAME": socket.if_indextoname(1)}
    for name, value in {**meeting, **interfaces, "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    arguments = "draftwire-target", "serve", f"--model={TARGET}", *FLAGS, "--drain-seconds=0"
    variables = os.environ | {"RANK": "1", "LOCAL_RANK": "1"}
    follower = subprocess.Popen([sys.executable, "-P", "-c", WITHOUT_UNPICKLING, *arguments[1:]], env=variables)
    try:
        with serving(tmp_path / "log", *arguments) as (leader, address):
            follower.send_signal(signal.SIGTERM)  # it must go on for as long as rank 0 does
            head = cluster.drafter(str(FIXTURES / "speculators-eagle3-a"), target_model=TARGET)
            check_same_tokens(cluster, TARGET, address, head)
            leader.terminate()
            assert (leader.wait(120), follower.wait(120)) == (0, 0)
    finally:
        follower.kill()
        follower.wait()


def test_a_step_can_name_only_the_calls_that_keep_the_ranks_in_step():
    with pytest.raises(ValueError, match="no call named '__init__'"):
        repeat_step(load_runner(TARGET, TorchBackend(torch.float32)), [("__init__", [])])


def test_a_follower_does_not_outlive_a_killed_leader(tmp_path):
    leader = psutil.Popen(command("draftwire-draft", "serve", f"--model={TARGET}", *FLAGS), stderr=subprocess.DEVNULL)
    try:
        (follower,) = eventually(leader.children, 60)
    finally:
        leader.kill()
        leader.wait()
    eventually(lambda: is_gone(follower), 60)


def test_two_ranks_give_every_familys_logits(tmp_path, tmp_path_factory):
    known = [name for name, settings in MODELS.items() if settings["family"] in transformers.CONFIG_MAPPING]
    folders = [make_family(name, tmp_path_factory) for name in known]
    for name in ("llama", "qwen3_5_moe")[: 1 + ("qwen3_5_moe" in known)]:
        original, architecture = make_original(name, tmp_path / name)
        folders.append(str(tmp_path_factory.mktemp("gguf")))
        write_gguf(original, f"{folders[-1]}/model.gguf", architecture, Type.Q4_1)
    variables = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    script = sys.executable, "-P", two_ranks.__file__
    ranks = [subprocess.Popen([*script, str(rank), tmp_path / "store", *folders], env=variables) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for folder in folders:
        runner = load_runner(folder, TorchBackend(torch.float32))
        start_sequence(runner)
        whole = runner.run([two_ranks.SEGMENT])
        for rank in range(2):
            np.testing.assert_allclose(np.load(f"{folder}/rank-{rank}.npy"), whole.logits, atol=3e-4, err_msg=folder)


def test_a_hybrid_with_experts_is_served_by_two_ranks(cluster, tmp_path, tmp_path_factory):
    model = make_family("qwen3_5_moe", tmp_path_factory)
    with serving(tmp_path / "log", "draftwire-target", "serve", f"--model={model}", *FLAGS) as (_, address):
        check_same_tokens(cluster, model, address, cluster.drafter(model, private=True))


def test_each_of_four_ranks_takes_a_quarter_of_the_weights(tmp_path):
    files = ModelFiles(make_model(tmp_path, num_key_value_heads=4))
    for rank in range(4):
        checkpoint, taken = Checkpoint(files), []
        take = checkpoint.take
        checkpoint.take = lambda *args, take=take, taken=taken, **options: (
            taken.append(take(*args, **options)) or taken[-1]
        )
        ShardDecoder(Shard(parse_config(files.config), rank, 4), checkpoint, ShardBackend(torch.float32))
        assert 0.23 < sum(tensor.nbytes for tensor in taken) / checkpoint.bytes < 0.26


def test_sizes_that_cannot_work_are_refused_before_any_rank_starts(cluster, monkeypatch):
    with pytest.raises(ConfigError, match="must divide the 4 attention heads"):
        cluster.target(private=True, tensor_parallel_size=3)
    with pytest.raises(ConfigError, match="is a draft head, which runs on one device"):
        cluster.drafter(str(FIXTURES / "medusa-vllm"), private=True, tensor_parallel_size=2)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigError, match="torchrun started 4 processes"):
        cluster.target(private=True, tensor_parallel_size=2)
