"""Another engine as a process that stays loaded, and answers one call for each line of its input."""

import importlib
import json
import os
import sys
from typing import NamedTuple


class Timing(NamedTuple):
    prefill_seconds: float
    decode_seconds: float
    first_tokens: int  # those that came at once with the first
    tokens: list[int]


def main(name: str, *arguments: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print what they like
    engine = importlib.import_module(f"benchmarks.peers.{name}_engine").Engine(*arguments)
    for method, *values in map(json.loads, sys.stdin):
        print(json.dumps(getattr(engine, method)(*values)), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
