"""Each file has some kernels and the functions that launch them.

A row's bits must not depend on its pass. So nothing is autotuned, and no float is added atomically. The number of rows
is never specialized on, and chooses only a product's tile, which leaves the order of its sums as it is. Whatever is
summed is contiguous and starts an allocation, since a pointer's alignment decides how a reduction is laid out.
"""
