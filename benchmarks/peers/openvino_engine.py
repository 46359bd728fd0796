"""OpenVINO GenAI's greedy decoding, plain and speculative, on weights that its own exporter quantized.

This runs in OpenVINO's own environment, stays loaded, and answers one call for each line of its input.
"""

import json
import os
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai
import torch

CACHE = Path.home() / ".cache" / "openvino-peer"


def exported(repo: str, precision: str) -> Path:
    path = CACHE / f"{repo.split('/')[-1]}-{precision}"
    if not path.exists():
        partial = path.with_name(f"{path.name}.partial")
        options = "--model", repo, "--task", "text-generation-with-past", "--weight-format", precision
        subprocess.run(
            [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", *options, partial], check=True
        )
        partial.rename(path)
    return path


class Clock(genai.StreamerBase):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[float, list[int]]] = []

    def write(self, tokens: int | list[int]) -> genai.StreamingStatus:
        self.steps.append((time.perf_counter(), tokens if isinstance(tokens, list) else [tokens]))
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def _pipeline(target: Path, **options: object) -> genai.LLMPipeline:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, False
    return genai.LLMPipeline(str(target), "CPU", scheduler_config=scheduler, **options)


class Engine:
    def __init__(self, target: str, draft: str, precision: str) -> None:
        self._path = exported(target, precision)
        self._plain = _pipeline(self._path)
        self._drafting = _pipeline(self._path, draft_model=genai.draft_model(str(exported(draft, "int8")), "CPU"))

    def loss(self, tokens: list[int], unscored: int) -> float:
        """The mean over all but the first `unscored` tokens."""
        ids = np.array([tokens[:-1]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
        inputs["position_ids"] = np.arange(ids.size)[None]
        logits = torch.from_numpy(self._model.create_infer_request().infer(inputs)["logits"][0])
        return float(torch.nn.functional.cross_entropy(logits[unscored - 1 :], torch.tensor(tokens[unscored:])))

    @cached_property
    def _model(self) -> ov.CompiledModel:
        return ov.compile_model(self._path / "openvino_model.xml", "CPU")

    def generate(self, prompt: list[int], max_tokens: int, length: int) -> dict[str, float]:
        """The fields of a `Sample`. A draft length of 0 is plain decoding."""
        pipeline = self._drafting if length else self._plain
        config = pipeline.get_generation_config()
        config.max_new_tokens, config.do_sample, config.num_assistant_tokens = max_tokens, False, length
        clock, started = Clock(), time.perf_counter()
        pipeline.generate(ov.Tensor(np.array([prompt], dtype=np.int64)), config, clock)
        (first_at, first), (last_at, _) = clock.steps[0], clock.steps[-1]
        tokens = sum(len(step) for _, step in clock.steps)
        return {
            "started": started,
            "first_at": first_at,
            "last_at": last_at,
            "first_tokens": len(first),
            "tokens": tokens,
        }


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # OpenVINO prints what it likes
    engine = Engine(*sys.argv[1:])
    for method, *values in map(json.loads, sys.stdin):
        print(json.dumps(getattr(engine, method)(*values)), file=replies, flush=True)


if __name__ == "__main__":
    main()
