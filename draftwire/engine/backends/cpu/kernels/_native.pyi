STRIP: int
GROUP: int
BLOCK: int
PAGE: int

FLOAT32: int
FLOAT16: int
BFLOAT16: int
INT8: int
INT4: int
FLOAT8: int
GROUPED: int
K_QUANT: int
SPAN: int

MXFP4: int
NVFP4: int
IQ4_NL: int
IQ4_XS: int
IQ3_S: int

CAUSAL: int
BLOCK_CAUSAL: int
BLOCK_FULL: int
IMAGE_FULL: int

LINEAR: int
NORM: int
CONCAT: int
STORE: int
ATTEND: int
COLUMNS: int
ADD: int
SCALE: int
GATE: int
ACTIVATE: int
CLAMP: int
EXPERTS: int
DELTA_RULE: int
EMBED: int
MEAN: int
CONVOLVE: int
HIDE_BLOCKS: int
EACH_HEAD: int

SILU: int
GELU_TANH: int
GELU: int
CLAMPED_SILU: int
SIGMOID: int
IDENTITY: int
RELU: int
SIGMOID_OF_ROOT: int

def instruction_sets() -> list[str]:
    """The instruction sets that this processor can run, the fastest first."""

def create_pool(threads: int, /) -> object: ...
def bind_worker(pool: object, worker: int, mask: bytes, /) -> bool:
    """Keep a thread of the pool on the processors in a bit mask, if the system can. Worker 0 is the caller."""

def encode(kind: int, source: int, result: int, other: int, inputs: int, outputs: int, /, **fields: float) -> bytes:
    """One `struct op`. A program is several, joined."""

def run(
    pool: object,
    instruction_set: int,
    program: bytes,
    rows: int,
    buffers: int,
    caches: int = ...,
    segments: tuple[int, ...] = ...,
    recurrences: tuple[int, ...] = ...,
    /,
) -> None:
    """Run a program with the GIL released. The arguments are those of `struct pass`, with pointers as integers."""
