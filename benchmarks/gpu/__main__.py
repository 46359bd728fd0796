"""Times the Triton runner against its goals, and each kernel against the bandwidth, as Markdown.

With TRITON_INTERPRET=1 it runs on the CPU at small shapes, which tries the script and measures nothing of use.
"""

from dataclasses import dataclass

import torch

from benchmarks.gpu import decoding, kernels
from benchmarks.harness import table
from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.triton.checks.large_model import EIGHT_B
from draftwire.engine.backends.triton.launching import INTERPRETED
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.process.flags import flag, new_app, with_groups

app = new_app(__doc__)


@dataclass(frozen=True)
class Trial:
    model: str = flag("Qwen/Qwen3-8B", "The target: a hub name or a folder.")
    draft_model: str = flag("Qwen/Qwen3-0.6B", "A draft model or head for it.")
    prompts: int = flag(len(decoding.PROMPTS), "How many prompts.", min=1, max=len(decoding.PROMPTS))
    tokens: int = flag(256, "Generated for each.", min=2, max=768)
    context: int = flag(2048, "Tokens in the cache when the kernels are timed.", min=1)


@app.command()
@with_groups
def report(trial: Trial) -> None:
    """Fails if the drafter changes a token."""
    if not (INTERPRETED or torch.cuda.is_available()):
        raise SystemExit("there is no GPU that torch can use")
    device, shapes = ("cpu", Shapes(64, 128, 2, 1, 16, 300)) if INTERPRETED else ("cuda", EIGHT_B)
    name, bandwidth = "The CPU" if INTERPRETED else torch.cuda.get_device_name(), kernels.measure_bandwidth(device)
    print(f"{name}: {TritonBackend(torch.bfloat16, device).arithmetic}. It reads {bandwidth / 1e9:.0f} GB/s.\n")
    print(table(kernels.HEADINGS, kernels.kernel_rows(shapes, device, trial.context, bandwidth)), "\n", flush=True)
    torch.cuda.empty_cache()

    runs = decoding.measure(trial.model, trial.draft_model, device, trial.prompts, trial.tokens)
    plain, drafted, inexact = (runs[name].speed for name in ("plain", "drafted", "torch"))
    share = plain * decoding.bytes_for_a_token(trial.model) / bandwidth
    rows = [
        ["Triton, plain", f"{plain:.1f}", f"{share:.0%} of the bandwidth", "70%"],
        ["torch, plain", f"{inexact:.1f}", f"exactness costs {1 - plain / inexact:.0%}", "under 15%"],
        [f"Triton with {trial.draft_model}", f"{drafted:.1f}", f"{drafted / plain:.2f} times plain", "2"],
    ]
    print(table([trial.model, "Tokens a second", "Result", "Goal"], rows))
    if runs["drafted"].outputs != runs["plain"].outputs:
        raise SystemExit("the drafter changed the output")
    print("\nThe drafter changed no token.")


app()
