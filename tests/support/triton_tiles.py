"""A GPU's tiles, for Triton's interpreter."""

from dataclasses import replace

from draftwire.engine.backends.triton.tiles import TILES

# The interpreter pays by the program, so these are shared out among fewer, and short sequences cross the partitions.
HOPPER_IN_BRIEF = replace(TILES["sm_90"], run=64, partitions=2, programs=1, elements=1 << 14)
