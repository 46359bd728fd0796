"""The Python API, with no server to start. Usage: python offline.py [MODEL [DRAFT_MODEL]]"""

import sys

from draftwire import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
draft_model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"

llm = LLM(model, speculative_config={"model": draft_model}, max_model_len=1024)
for result in llm.generate(["The capital of France is", "def fibonacci(n):"], SamplingParams(temperature=0)):
    print(repr(result.prompt), repr(result.outputs[0].text))
