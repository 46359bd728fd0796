"""The columns of the tables through which the kernels learn a pass's layout. `tables.py` fills them."""

import triton.language as tl

# Of a row, for one of the page tables. An offset counts into the pass's `lists`, which have an item for each of the
# table's groups in turn.
SLOT = tl.constexpr(0)  # among its sequence's; -1 in a row of padding
LENGTH = tl.constexpr(1)  # its position plus one
WHOLE = tl.constexpr(2)  # how many slots it sees if it sees the whole branch, or its whole image
TRUNK = tl.constexpr(3)
PAGES = tl.constexpr(4)  # the offset of its sequence's frames, as if none had been dropped
PATH = tl.constexpr(5)  # the offset of the cache's slots of its ancestors in the branch, and of its own
ROW_COLUMNS = tl.constexpr(6)

# Of a block: some consecutive rows of one sequence, which attend together.
FIRST = tl.constexpr(0)
MEMBERS = tl.constexpr(1)
BRANCHES = tl.constexpr(2)  # whether some row's ancestors are not simply the slots before it
BLOCK_COLUMNS = tl.constexpr(3)

# Of a sequence's recurrence, whose rows are numbered as in `Recurrence`.
BEFORE = tl.constexpr(0)  # the address of a state's items; that of its recent rows is in the next column
AFTER = tl.constexpr(2)
STORED = tl.constexpr(4)
STORED_AT = tl.constexpr(6)
RECENT = tl.constexpr(7)  # how many rows `before` has
FIRST_ROW = tl.constexpr(8)  # of the pass
CHAIN_END = tl.constexpr(9)
NODES = tl.constexpr(10)
PARENTS = tl.constexpr(11)  # the offset of the nodes' parents, after which come the nodes to step through
VISITS = tl.constexpr(12)  # how many of those there are
RECURRENCE_COLUMNS = tl.constexpr(13)
