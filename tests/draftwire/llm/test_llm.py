"""The Python API, against a server that is running."""

import subprocess
import sys
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import torch
from tqdm import tqdm

from draftwire import LLM, SamplingParams, StructuredOutputsParams, TokensPrompt
from draftwire.client import Chat, Client
from draftwire.errors import ConfigError, ContextLengthError, InvalidRequestError, UnknownModelError
from draftwire.llm import PromptError, answering
from draftwire.llm.server import as_flags
from tests.support.cluster import eventually, is_empty, target_load
from tests.support.models import TARGET, copy_model

HI = [{"role": "user", "content": "Hi"}]
GREEDY = SamplingParams(temperature=0, max_tokens=6)


@pytest.fixture
def llm(cluster):
    return LLM(address=cluster.orchestrator(drafter=cluster.drafter(), num_speculative_tokens=2).address)


def texts(results):
    return [result.outputs[0].text for result in results]


def test_results_come_in_order_with_the_tokens_that_the_client_gets(llm):
    prompts = ["a", "longer", {"prompt": "b"}, TokensPrompt(prompt_token_ids=[1, 2]), np.array([3])]
    results = llm.generate(prompts, SamplingParams(n=2, seed=7, top_k=-1))
    assert [result.prompt for result in results] == ["a", "longer", "b", None, None]
    assert [result.request_id for result in results] == list("01234")
    for result in results:
        second = Client(llm.address).complete(result.prompt_token_ids, seed=8, max_tokens=16)
        assert (result.outputs[1].token_ids, result.outputs[1].text) == (second.token_ids, second.text)
        assert result.outputs[1].logprobs is result.outputs[1].cumulative_logprob is result.prompt_logprobs is None
    assert len(llm.generate([1, 2])) == len(llm.generate("ab")) == 1 and llm.generate([]) == []


def test_a_script_repeats_itself_and_its_prompts_do_not(llm):
    first, again, other = (texts(LLM(address=llm.address, seed=seed).generate(["a"] * 2)) for seed in (0, 0, 1))
    assert first == again != other and first[0] != first[1]


def test_log_probabilities_and_reasons_have_vllms_shape(llm):
    only_a = {"allowed_token_ids": [97], "max_tokens": 3}
    params = [
        SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=True),
        SamplingParams(stop="aa", **only_a),
        SamplingParams(stop_token_ids=[97], **only_a),
    ]
    results = llm.generate(["Hi"] * 3, params)
    outputs = [result.outputs[0] for result in results]
    assert [(each.finish_reason, each.stop_reason) for each in outputs] == [
        ("length", None),
        ("stop", "aa"),
        ("stop", 97),
    ]
    chosen = [entry[token] for token, entry in zip(outputs[0].token_ids, outputs[0].logprobs, strict=True)]
    assert [each.rank for each in chosen] == [1, 1, 1] and len(outputs[0].logprobs[0]) == 2
    assert outputs[0].cumulative_logprob == sum(each.logprob for each in chosen)
    assert results[0].prompt_logprobs[0] is None and results[0].prompt_logprobs[-1][ord("i")].decoded_token == "i"


def test_only_the_default_parameters_take_the_models_own(cluster, tmp_path):
    model = copy_model(TARGET, tmp_path, generation_config={"do_sample": False, "max_new_tokens": 2})
    llm = LLM(address=cluster.orchestrator(cluster.target(model, private=True, max_model_len=32)).address)
    assert len(set(texts(llm.generate(["a"] * 2)))) == 1
    first, second = llm.generate(["a"] * 2, SamplingParams(max_tokens=None, ignore_eos=True))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids
    assert len(first.prompt_token_ids + first.outputs[0].token_ids) == 32


def test_a_chat_has_its_rendered_prompt_and_all_that_the_model_wrote(cluster):
    llm = LLM(address=cluster.orchestrator(reasoning_parser="qwen3").address)
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    first, second = llm.chat([HI, in_parts], GREEDY)
    assert first.outputs[0].token_ids == Client(llm.address).complete(Chat(HI), temperature=0, max_tokens=6).token_ids
    assert (
        first.prompt
        == second.prompt
        == llm.get_tokenizer().apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    )
    thought = "<think>a</think>b"
    held = SamplingParams(max_tokens=30, structured_outputs=StructuredOutputsParams(choice=[thought]))
    assert texts(llm.chat(HI, held, tools=[{"type": "function", "function": {"name": "f"}}])) == [thought]


def test_the_bar_and_the_metrics_count_what_was_done(llm):
    shown = StringIO()
    llm.generate(["a", "b"], SamplingParams(max_tokens=7, ignore_eos=True), use_tqdm=partial(tqdm, file=shown))
    assert "2/2" in shown.getvalue() and "14 tokens" in shown.getvalue()
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in llm.get_metrics()}
    assert metrics["accepted_tokens"].value == sum(metrics["accepted_tokens_per_pos"].values) > 0


def test_more_prompts_than_the_servers_queue_holds_are_all_answered(cluster, llm, monkeypatch):
    monkeypatch.setattr(answering, "_RETRY_SECONDS", 0.01)
    small = LLM(address=cluster.orchestrator(max_num_seqs=1, max_num_queued=1).address)
    assert texts(small.generate(list("abcdefgh"), GREEDY)) == texts(llm.generate(list("abcdefgh"), GREEDY))


def test_a_prompt_that_fails_is_named_and_the_finished_ones_are_kept(llm):
    llm._at_once = 1
    with pytest.raises(ValueError, match=r"prompt 1: .*maximum context") as refusal:
        llm.generate(["a", "b" * 9000], GREEDY)
    assert isinstance(refusal.value.__cause__, ContextLengthError) and refusal.value.outputs == [None, None]
    with pytest.raises(PromptError, match="prompt 0: the prompt is empty") as refusal:
        llm.generate(["", "a"], GREEDY)
    assert texts(refusal.value.outputs[1:]) == texts(llm.generate("a", GREEDY))


def test_what_cannot_be_done_is_refused_by_name(llm):
    for kind, cause, attempt in [
        (PromptError, "prompt 1: .* not nan", lambda: llm.generate(["a", float("nan")])),
        (PromptError, "multi_modal_data", lambda: llm.generate({"prompt": "a", "multi_modal_data": {"video": 1}})),
        (PromptError, "top_p must be", lambda: llm.generate("a", SamplingParams(top_p=2))),
        (PromptError, "a message must be", lambda: llm.chat("Hi")),
        (ValueError, "a list of 2", lambda: llm.generate(["a", "b"], [GREEDY])),
        (InvalidRequestError, "lora_request", lambda: llm.generate("a", lora_request=1)),
        (UnknownModelError, "other", lambda: LLM("other", address=llm.address)),
        (ConfigError, "dtype sets up a server", lambda: LLM(address=llm.address, dtype="half")),
        (ConfigError, "closed", lambda: (llm.close(), llm.generate("a"))),
    ]:
        with pytest.raises(kind, match=cause):
            attempt()


def test_an_interrupt_cancels_what_is_running_and_leaves_the_llm_usable(cluster, llm, brake):
    class Interrupting(tqdm):
        def update(self, count):
            eventually(lambda: target_load(cluster.target()).open_sequences)
            raise KeyboardInterrupt

    held = SamplingParams(max_tokens=100, ignore_eos=True)  # by the brake
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], [GREEDY, held], use_tqdm=Interrupting)
    eventually(lambda: is_empty(target_load(cluster.target())))
    assert llm.generate("a", GREEDY)


def test_keywords_become_flags():
    settings = {"a_b": False, "c": None, "d": {"model": Path("x")}, "e": ["f", "g"], "h": [[0]], "i": torch.bfloat16}
    assert as_flags(settings) == ["--a-b=false", '--d={"model": "x"}', "--e=f", "--e=g", "--h=[[0]]", "--i=bfloat16"]


def test_the_package_imports_little_and_the_api_no_torch():
    script = (
        "import sys, draftwire; assert not {'grpc', 'numpy', 'tqdm'} & set(sys.modules);"
        "from draftwire import LLM; assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
