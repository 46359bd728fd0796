"""Each file has some kernels and the functions that launch them.

A row's bits must not depend on its pass. So nothing is autotuned, no float is added atomically, and no tile is chosen
by the number of rows, which is never specialized on. Every operand is contiguous and starts an allocation, since a
pointer's alignment decides how a reduction is laid out.
"""
