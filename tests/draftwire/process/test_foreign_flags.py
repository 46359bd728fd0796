"""Command lines that were written for vLLM or llama.cpp."""

import json
import logging
import shlex

import pytest

from draftwire.process.commands.foreign import llama_cpp, vllm
from tests.support.commands import invoke, options_of_up


def up(line):
    return options_of_up(*shlex.split(line))


def stack_of(line):
    stack, _ = up(line)
    return stack


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "-tp 4 --gpu_memory_utilization=0.8 --dtype half --enforce-eager --max-num-batched-tokens 4K",
            "--target-tensor-parallel-size 4 --target-gpu-memory-utilization 0.8 --target-dtype float16 "
            "--target-enforce-eager --target-max-num-batched-tokens 4096",
        ),
        (
            """--speculative-config '{"method": "eagle3", "model": "a/head", "num_speculative_tokens": 3}'""",
            "--draft-model a/head --num-speculative-tokens 3",
        ),
        (
            "--speculative_config.method mtp --speculative-config.num_speculative_tokens=2 -sc.enforce_eager True",
            "--draft-model auto --num-speculative-tokens 2 --draft-enforce-eager",
        ),
        (
            """--spec-tokens 4 -sc '{"method": "ngram", "prompt_lookup_max": 3, "moe_backend": "x"}'""",
            "--draft-model suffix --num-speculative-tokens 4",
        ),
        ("-sc.model a/head --draft-model none", "--draft-model none"),
        (
            "--enforce_eager=false --no-trust-remote-code --enable_prefix_caching=False --kv-cache-dtype bfloat16",
            "--no-enable-prefix-caching",
        ),
        (
            """--device neuron --override-neuron-config '{"enable_fused_speculation": true, "fused_qkv": true}'""",
            """--target-device neuron --target-override-neuron-config '{"fused_qkv": true}'""",
        ),
        (
            "--hf-overrides.text_config.layer_types+ a,b --hf-overrides.text_config.layer_types+ c",
            """--hf-overrides '{"text_config": {"layer_types": ["a", "b", "c"]}}'""",
        ),
        (
            "-md small.gguf -c 0 -np 4 --draft-max 8 --draft-min 1 -td 2 -t 6 -ngl 0 -ngld 99 -devd CUDA1",
            "--draft-model small.gguf --max-num-seqs 4 --max-speculative-tokens 8 --target-threads 6 "
            "--draft-threads 2 --target-device cpu --draft-device cuda:1",
        ),
        (
            "-c 8192 -t 3 -ctk q8_0 -ctv q8_0",
            "--max-model-len 8K --target-threads 3 --draft-threads 3 --kv-cache-dtype int8",
        ),
        (
            "--temp 0.7 --top-k 20 -n -1 --reasoning off",
            """--override-generation-config '{"temperature": 0.7, "top_k": 20}' """
            """--default-chat-template-kwargs '{"enable_thinking": false}'""",
        ),
        (
            "--rope-scaling yarn --rope-scale 4",
            """--hf-overrides '{"rope_scaling": {"rope_type": "yarn", "factor": 4}}'""",
        ),
    ],
)
def test_their_flags_set_what_ours_would(theirs, ours):
    assert stack_of(f"a/model {theirs}") == stack_of(f"--target-model a/model {ours}")


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("--trust-remote-code a/model", "a/model"),
        ("--block-size 16 -O3 -cc.mode 3 a/model --cudagraph-capture-sizes 1 2 4", "a/model"),
        ("--model=a/model", "a/model"),
        ("-fa on --jinja --no-mmap -m model.gguf -fa", "model.gguf"),
        ("-hf a/model-GGUF:Q8_0", "a/model-GGUF:Q8_0"),
        ("-hff b.gguf -hf a/model-GGUF", "a/model-GGUF:b.gguf"),
    ],
)
def test_a_model_that_is_named_their_way_is_served_over_http(line, model):
    stack, front = up(line)
    assert (stack.target_model, front.http, front.any_port_if_taken) == (model, "127.0.0.1:8000", True)


def test_our_own_way_opens_no_further_port():
    _, front = up("--target-model a/model")
    assert (front.http, front.any_port_if_taken) == (None, False)


def test_a_host_is_for_http_alone_and_a_grpc_port_that_was_asked_for_is_kept():
    _, front = up("a/model --host 0.0.0.0 --port 9000 --listen 127.0.0.1:50050")
    assert (front.http, front.listen, front.any_port_if_taken) == ("0.0.0.0:9000", "127.0.0.1:50050", False)
    assert options_of_up("a/model", DRAFTWIRE_PORT="tcp://10.0.0.1:80")[1].http == "127.0.0.1:8000"


def test_lists_are_read_in_both_servers_ways(tmp_path):
    (tmp_path / "keys").write_text("# ours\r\none\r\n\r\ntwo\r\n", "utf-8-sig")
    for line in ("--served-model-name x y --api-key one two", f"-a x,y --api-key-file {tmp_path / 'keys'}"):
        _, front = up(f"a/model {line}")
        assert (front.model_names(), front.api_keys()) == (["x", "y"], ["one", "two"])
    (tmp_path / "keys").write_text("# none yet\n")
    assert "has no key" in up(f"a/model --api-key-file {tmp_path / 'keys'}")


def test_the_flags_that_have_no_effect_are_named(caplog):
    with caplog.at_level(logging.INFO, "orchestrator"):
        assert stack_of("a/model --async-scheduling -ngl 99 -q awq_marlin") == stack_of("a/model")
    assert "cannot change an answer: --async-scheduling, -ngl, -q" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a/model --kv-cache-dtype fp8_e4m3", "--kv-cache-dtype: there is no FP8 cache"),
        ("""a/model --additional-config '{"neuron_config": {"a_buckets": [1], "b": 1}}'""", "neuron_config's 'b'"),
        ("a/model -dp 2", "-dp: run a draftwire-target for each replica"),
        ("a/model --runner pooling", "no embeddings"),
        ("a/model --lora-modules a=b c=d", "--lora merges one"),
        ("a/model --logits-processors x.y", "--logits-processors: this command has no such flag"),
        ("a/model --max-modl-len 8", "did you mean --max-model-len?"),
        ("a/model --no-jinja", "the chat template is always used"),
        ("a/model --mirostat 2", "this sampler is not built"),
        ("a/model -ctk q8_0", "both -ctk q8_0 and -ctv q8_0"),
        ("a/model -sc.model b -sc.rejection_sample_method synthetic", "changes the output"),
        ("a/model -sc {method:mtp}", "-sc: this is not JSON"),
        ("a/model --hf-overrides [1]", "must be a JSON object"),
        ("a/model --block-size --port 1", "--block-size: it needs a value"),
        ("a/model --enforce-eager=maybe", "true or false"),
        ("a/model -m b.gguf", "give MODEL or -m, not both"),
        ("--api-key secret a/model", "put MODEL before the flags"),
        ("-hff b.gguf", "it needs -hf"),
    ],
)
def test_what_could_change_an_answer_or_is_a_mistake_is_refused(line, cause):
    assert cause in up(line)


def test_all_the_refusals_come_at_once_and_repeat_no_value():
    error = up("a/model --hf-token hf_secret --tokenizer-mode mistral --omni")
    assert all(cause in error for cause in ("set HF_TOKEN", "--tokenizer-mode:", "--omni:"))
    assert "hf_secret" not in error


def test_a_parent_program_is_told_of_a_refusal():
    for flag in ("--omni", "--max-num-seqs=many"):
        kind, message = json.loads(invoke("up", "--supervised", flag).stdout)
        assert kind == "failed" and flag.partition("=")[0] in message


def test_a_running_server_cannot_be_given_their_flags_either():
    assert "-md sets up a server" in invoke("generate", "Hi", "--server", "127.0.0.1:1", "-md", "a").stderr


def test_no_spelling_has_two_rules():
    spellings = " ".join([*vllm.RULES, *llama_cpp.RULES]).split()
    assert len(spellings) == len(set(spellings))
