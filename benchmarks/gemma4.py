"""What Gemma 4's assistant is sent, and what skipping the shared layers saves: python -m benchmarks.gemma4

The weights are random. The model has E2B's widths, a fifth of its layers of each sort, and a tiny vocabulary.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.link import link
from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.runner import Segment
from draftwire.hidden_states import FINAL_NORM
from tests.support.assistants import make_assistant
from tests.support.cluster import Cluster
from tests.support.models import VOCAB, load_runner, make_model, start_sequence

PROMPT = [index * 89 % 256 for index in range(256)]
NEW_TOKENS = 32
HEADS = {"num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512}
E2B = {
    **HEADS,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_hidden_layers": 7,
    "num_kv_shared_layers": 4,
    "layer_types": ["full_attention" if layer in (2, 6) else "sliding_attention" for layer in range(7)],
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCAB,
    "max_position_embeddings": 512,
}


def prompt_speedup(target: str) -> float:
    """A tap of the final norm at every position makes all the layers run."""
    runner = load_runner(target, CpuBackend(torch.bfloat16))

    def seconds(*taps: int) -> float:
        segment, started = Segment(start_sequence(runner), PROMPT, outputs=1, taps=taps), time.thread_time()
        runner.run([segment])
        runner.release(segment.sequence)
        return time.thread_time() - started

    return median(seconds(FINAL_NORM) / seconds() for _ in range(5))


def drafter_bytes(target: str, assistant: str) -> tuple[float, float]:
    """For a token of the prompt and for a new one: all that crosses the draft service's sockets, either way."""
    cluster, packets = Cluster(), list[int]()
    served = cluster.target(target, enable_prefix_caching=False)
    with link(cluster.drafter(assistant, target_model=target).address, packets=packets) as address:
        client = cluster.client(served, address, num_speculative_tokens=3)

        def carried(prompt: int, new: int) -> int:
            packets.clear()
            client.complete(PROMPT[:prompt], seed=0, max_tokens=new, ignore_eos=True)
            return sum(packets)

        carried(32, 8)  # which opens the connections
        short, long_prompt, long_output = carried(32, 8), carried(len(PROMPT), 8), carried(32, 8 + NEW_TOKENS)
        cluster.end_test()
        cluster.close()
    return (long_prompt - short) / (len(PROMPT) - 32), (long_output - short) / NEW_TOKENS


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        target = make_model(Path(folder, "target"), "gemma4_text", dtype=torch.bfloat16, **E2B)
        assistant = make_assistant(Path(folder, "assistant"), "gemma4_assistant", HEADS, backbone_hidden_size=1536)
        print(f"A prompt of {len(PROMPT)} tokens is read {prompt_speedup(target):.2f} times as fast")
        for_prompt, for_output = drafter_bytes(target, assistant)
        print(
            f"Bytes to and from the assistant: {for_prompt:,.0f} for a prompt's token, {for_output:,.0f} for a new one"
        )


if __name__ == "__main__":
    main()
