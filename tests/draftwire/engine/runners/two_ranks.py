"""One of two gloo ranks, which writes each model's logits: python two_ranks.py RANK STORE MODEL..."""

import sys

import numpy as np
import torch
from torch import distributed

from draftwire.engine.models.families import parse_config
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.runners.parallel.shards import Shard, ShardBackend, ShardDecoder
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.tree import TokenTree

SEGMENT = Segment(0, range(120, 140), TokenTree((5, 6, 7), (-1, -1, 1)), outputs=23)

if __name__ == "__main__":
    _, rank, store, *folders = sys.argv
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    for folder in folders:
        files, backend = ModelFiles(folder), ShardBackend(torch.float32)
        config, checkpoint = parse_config(files.config), Checkpoint(files)
        config.tidy(checkpoint)
        runner = PagedRunner(ShardDecoder(Shard(config, int(rank), 2), checkpoint, backend), backend, 64)
        checkpoint.finish()
        runner.open(0)
        runner.reserve(0, 64)
        np.save(files.folder / f"rank-{rank}.npy", runner.run([SEGMENT]).logits)
    distributed.destroy_process_group()
