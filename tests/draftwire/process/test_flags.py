"""Flags from a file, sizes, and the layout of --help."""

import re

import pytest

from draftwire.process.flags import flag_names
from orchestrator.cli.options import StackOptions
from tests.support.commands import invoke
from tests.support.commands import options_of_up as parse

CONFIG = """\
# As for vLLM
model: café/model
host: 127.0.0.2
tensor-parallel-size: 2
max_model_len: 8k
max-num-seqs: 7
revision: 1.10
api-key: 0123
no-enable-prefix-caching: true
draft-ahead: false
trace: null
served-model-name: [one, two]
allowed-origins: ["https://a.example", "https://b.example"]
speculative-token-tree: [[0], [0, 0]]
override-neuron-config: {fused_qkv: true}
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_sets_what_the_same_flags_would(tmp_path, encoding, newline):
    (tmp_path / "up.yaml").write_text(CONFIG, encoding, newline=newline)
    stack, front = parse("--config", tmp_path / "up.yaml")
    assert (stack.target_model, stack.revision, stack.target.tensor_parallel_size) == ("café/model", "1.10", 2)
    capacity = stack.capacity
    assert (capacity.max_model_len, capacity.max_num_seqs, capacity.enable_prefix_caching) == (8000, 7, False)
    assert (stack.rounds.draft_ahead, stack.rounds.trace, stack.rounds.fixed_budget().max_nodes) == (False, None, 2)
    assert stack.target.override_neuron_config == '{"fused_qkv": true}'
    assert (front.http, front.api_key, front.model_names()) == ("127.0.0.2:8000", ["0123"], ["one", "two"])
    assert front.origins() == ["https://a.example", "https://b.example"]


VLLM_EXTRAS = "trust-remote-code: true\nno-enable-chunked-prefill: true\nkv-cache-dtype: auto\nquantization: awq\n"


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (VLLM_EXTRAS + "dtype: half", "--target-dtype float16"),
        (
            "speculative-config: {method: eagle3, model: a/b, num_speculative_tokens: 3, quantization: gptq_marlin}",
            "--draft-model a/b --num-speculative-tokens 3",
        ),
        ("""speculative_config: '{"method": "ngram", "prompt_lookup_max": 4}'""", "--draft-model suffix"),
        (
            "speculative-config: {method: qwen3_5_mtp, num_speculative_tokens: 1, speculative_token_tree: '[(0,)]'}",
            "--draft-model auto --speculative-token-tree [(0,)]",
        ),
    ],
)
def test_vllms_own_keys_are_their_equals_here_or_nothing(tmp_path, text, flags):
    (tmp_path / "up.yaml").write_text(text)
    stack, _ = parse("--config", tmp_path / "up.yaml")
    assert stack == parse(*flags.split())[0]


def test_a_host_may_be_an_ipv6_address(tmp_path):
    (tmp_path / "up.yaml").write_text("host: ::1\nport: 9000\n")
    assert parse("--config", tmp_path / "up.yaml")[1].http == "[::1]:9000"


def test_the_command_line_and_the_environment_override_the_file(tmp_path):
    (tmp_path / "up.yaml").write_text(CONFIG)
    stack, front = parse("--max-num-seqs", 3, "--config", tmp_path / "up.yaml", DRAFTWIRE_API_KEY="other")
    assert (stack.capacity.max_num_seqs, front.api_key, stack.revision) == (3, ["other"], "1.10")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "http: a\nmax-modl-len: 8\n",
            "line 2, max-modl-len: this command has no such flag; did you mean --max-model-len?",
        ),
        ("model: a\ntarget-model: b\n", "line 2, target-model: --target-model is set twice"),
        ("http: a\n\tport: 1\n", "line 2: this is not YAML"),
        ("--max-num-seqs 3\n", "must have a flag on each line"),
        ("kv-cache-dtype: fp8\n", "there is no FP8 cache"),
        ("tokenizer-mode: slow\n", "line 1, tokenizer-mode: the model's own tokenizer.json"),
        ("quantization: fp8\n", "leave it out for a checkpoint that is in FP8"),
        ("speculative-config: {model: a, tokens: 3}\n", "'tokens' has no equal here"),
        ("speculative-config: {method: eagle}\n", "needs a model"),
        ("max-num-seqs: many\n", "--max-num-seqs"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, cause):
    (tmp_path / "up.yaml").write_text(text)
    assert cause in parse("--config", tmp_path / "up.yaml")


def test_a_port_on_the_command_line_keeps_the_files_host(tmp_path):
    (tmp_path / "up.yaml").write_text("host: 127.0.0.2\nport: 9000\n")
    assert parse("--port", 9001, "--config", tmp_path / "up.yaml")[1].http == "127.0.0.2:9001"


def test_names_in_a_variable_are_separated_by_commas_and_keep_their_spaces():
    assert parse(DRAFTWIRE_SERVED_MODEL_NAME="My Model, other")[1].model_names() == ["My Model", "other"]


def test_sizes_are_read_as_vllm_reads_them():
    sizes = {"8192": 8192, "8k": 8000, "8K": 8192, "25.6k": 25600, "auto": None, "-1": None}
    assert {text: parse("--max-model-len", text)[0].capacity.max_model_len for text in sizes} == sizes
    assert parse("--draft-kv-cache-memory-bytes", "1.5G")[0].draft.kv_cache_memory_bytes == 3 << 29
    assert "is not a whole number" in parse("--max-model-len", "8kb")
    assert "is not at least 2" in parse("--max-model-len", "1")


def test_ups_help_begins_with_five_flags_and_has_all_the_others_in_groups():
    text = invoke("up", "--help").stdout
    groups = text.partition("\nOptions:\n")[2].split("\n\n")
    sections = [re.findall(r"^  (--[\w-]+)", section, re.MULTILINE) for section in groups]
    assert sections[0] == ["--draft-model", "--host", "--port", "--max-model-len", "--api-key"]
    assert len(sections) > 6 and flag_names(StackOptions) <= set(re.findall(r"--([\w-]+)", text))
