"""The shapes at which the kernels are compiled ahead of time, and timed."""

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.models.layers.ops import DeltaShape, IndexerShape, Routing

# Llama 3 8B's, with experts and linear attention of the sizes that models of its class have.
EIGHT_B = Shapes(
    hidden=4096,
    inner=14336,
    heads=32,
    kv_heads=8,
    head_size=128,
    vocabulary=128256,
    experts=128,
    expert_inner=1536,
    routing=Routing(8),
    further=(
        DeltaShape(key_heads=16, value_heads=32, key_size=128, value_size=128, taps=4),
        DeltaShape(key_heads=8, value_heads=64, key_size=128, value_size=64, taps=4, is_mamba=True),
        IndexerShape(heads=4, size=128, block=4, chosen=512, most_blocks=65536),
    ),
    quantized=True,
)
