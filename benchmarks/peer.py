"""Another engine as a process that stays loaded, and times one prompt for each line of its input.

It runs in the environment that has llama-cpp-python, and imports nothing of Draftwire.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

Timing = tuple[float, float, list[int]]  # seconds to the first token, seconds from there to the last, the tokens
Engine = Callable[[list[int], int, str], Timing]


def llama_cpp(target_name: str, draft_name: str, precision: str, eos: int) -> Engine:
    """A set-up is a draft length and a confidence cut-off, such as 5:0.4."""
    import llama_peer as peer

    peer.lc.llama_log_set(peer.quiet, None)
    peer.lc.llama_backend_init()
    target = peer.Model(peer.gguf_file(target_name, precision), os.cpu_count())
    draft = peer.Model(peer.gguf_file(draft_name, "q8_0"), os.cpu_count())

    def generate(prompt: list[int], max_tokens: int, setup: str) -> Timing:
        most, least_confidence = setup.split(":")
        started = time.perf_counter()
        result = peer.run(target, draft, [prompt], eos, max_tokens, int(most), float(least_confidence))
        seconds, (tokens,) = time.perf_counter() - started, result["outputs"]
        decoding = (len(tokens) - 1) / result["decode_tok_s"]
        return seconds - decoding, decoding, tokens

    return generate


class Clock:
    """A streamer that notes when the first new tokens come, after the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times += [time.perf_counter()] * tokens.numel()

    def end(self) -> None:
        pass


def assisted(target_name: str, draft_name: str, precision: str, eos: int) -> Engine:
    """transformers' assisted generation, with its default schedule."""
    target, draft = (AutoModelForCausalLM.from_pretrained(name, dtype=precision) for name in (target_name, draft_name))

    def generate(prompt: list[int], max_tokens: int, setup: str) -> Timing:
        clock, started, ids = Clock(), time.perf_counter(), torch.tensor([prompt])
        settings = {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": eos, "streamer": clock}
        output = target.generate(ids, attention_mask=torch.ones_like(ids), assistant_model=draft, **settings)
        first, *_, last = times = clock.times[len(prompt) :]
        # As everywhere, decoding leaves out the first chunk, which here can be several tokens.
        return first - started, last - first, output[0, len(prompt) + times.count(first) - 1 :].tolist()

    return generate


def main(kind: str, target: str, draft: str, precision: str) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(target)
    engine = {"llama.cpp": llama_cpp, "transformers": assisted}[kind](target, draft, precision, tokenizer.eos_token_id)
    for line in sys.stdin:
        request: dict[str, Any] = json.loads(line)
        messages = [{"role": "user", "content": request["text"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        print(json.dumps([len(prompt), *engine(prompt, request["max_tokens"], request["setup"])]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
