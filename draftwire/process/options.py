"""The flags that more than one program takes."""

from dataclasses import dataclass, field
from typing import Literal

from draftwire.limits import MAX_TREE_NODES
from draftwire.process.commands.json_flags import require_object
from draftwire.process.commands.sizes import size_parser
from draftwire.process.flags import flag

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"

ORCHESTRATOR_ADDRESS = "127.0.0.1:50050"
TARGET_ADDRESS = "127.0.0.1:50051"
DRAFT_ADDRESS = "127.0.0.1:50052"

PREFILL_ROWS, GPU_PREFILL_ROWS = 264, 2048

LogLevel = Literal["debug", "info", "warning", "error"]


@dataclass(frozen=True)
class DeviceOptions:
    """Where and how the model runs."""

    revision: str | None = flag(None, "The model's branch, tag or commit on the Hub.")
    device: str = flag("auto", "cpu, cuda, cuda:1, mps, npu, neuron or another torch device; auto is the best present.")
    runner: Literal["auto", "cpu", "triton", "torch", "transformers", "neuron"] = flag(
        "auto", "cpu and triton are the exact kernels; auto goes by the device and the architecture."
    )
    kernels: Literal["auto", "avx512", "avxvnni", "avx2", "i8mm", "dotprod", "portable"] = flag(
        "auto", "The native kernels' instruction set."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag("auto", "The weights' type; auto is as stored.")
    quantization: Literal["auto", "none", "int8", "int4"] = flag(
        "auto", "Of weights stored as floats; auto is none for a target, int8 for a drafter."
    )
    threads: int | None = flag(
        None, "CPU threads. Default: one for each physical core, within a CPU quota.", min=1, max=1024
    )
    kv_cache_memory_bytes: int | None = flag(
        None,
        "The most memory for the KV cache. Default: a share of the free memory, up to 4 GiB except on CUDA.",
        parser=size_parser(1),
    )
    gpu_memory_utilization: float | None = flag(
        None,
        "The share of a CUDA device for weights, a pass and cache. Default: 0.85; a drafter's cache has 0.05.",
        min=0,
        max=1,
    )
    enforce_eager: bool = flag(False, "Do not use CUDA graphs.")
    tensor_parallel_size: int = flag(1, "Split the model over this many devices.", min=1)
    max_num_batched_tokens: int | None = flag(
        None,
        f"The most prompt tokens in one pass. Default: {PREFILL_ROWS}, or {GPU_PREFILL_ROWS} with triton on a GPU.",
        parser=size_parser(1, 65536),
    )
    override_neuron_config: str | None = flag(None, 'Fields of NeuronConfig as JSON, such as {"fused_qkv": true}.')
    neuron_aux_layers: str | None = flag(None, "The layers whose inputs a Neuron target returns, such as 2,16,29.")
    neuron_cache_dir: str = flag("~/.cache/draftwire/neuron", "Where compiled Neuron models are kept.")
    pass_timeout: float | None = flag(
        None, "Seconds without progress that make a pass stuck. Default: 30, and more for a slow model.", min=0.1
    )
    activations: Literal["auto", "int8", "int16"] = flag(
        "auto", "What --quantization's weights are multiplied by. int8 is faster; auto is that for a drafter."
    )
    lora: str | None = flag(None, "A PEFT LoRA adapter to merge into the weights, as a hub name or a folder.")
    kv_cache_dtype: Literal["auto", "int8"] = flag(
        "auto", "int8 nearly halves the KV cache, on the cpu runner. It changes the output slightly."
    )
    hf_overrides: str | None = flag(None, "Fields to change in the model's config, as JSON.", callback=require_object)


@dataclass(frozen=True)
class CapacityOptions:
    """Capacity."""

    max_model_len: int | None = flag(
        None,
        "The longest sequence, such as 8K. Default: the model's, or what the cache holds.",
        parser=size_parser(2, auto=True),
    )
    max_num_seqs: int = flag(64, "The most sequences that run at once.", min=1)
    enable_prefix_caching: bool = flag(True, "Reuse the cache of prompts that begin alike.")


@dataclass(frozen=True)
class VerifyOptions:
    """Rounds and prompts."""

    max_speculative_tokens: int | None = flag(
        None, f"The most nodes in a proposal. Default: {MAX_TREE_NODES}, or 5 on Neuron.", min=0, max=MAX_TREE_NODES
    )
    fused_draft_model: str | None = flag(None, "An EAGLE head to compile into a Neuron target, in place of a drafter.")


@dataclass(frozen=True)
class ImageOptions:
    """Images."""

    language_model_only: bool = flag(False, "Do not load the vision tower, and refuse images.")
    mmproj: str | None = flag(None, "A GGUF's vision tower. Default: the mmproj file that was published with it.")
    mm_processor_kwargs: str | None = flag(
        None, 'Settings of the image processor as JSON, such as {"max_pixels": 1000000}.', callback=require_object
    )


@dataclass(frozen=True)
class HeadOptions:
    """Corrections to what a head's checkpoint says."""

    aux_layers: str | None = flag(None, "The target layers whose inputs a head reads, such as 2,16,29.")
    rope_theta: float | None = flag(None, "A head's RoPE base.", min=1)
    norm_before_residual: bool | None = flag(None, "EAGLE-3: the first residual is the normed feature.")
    norm_before_fc: bool | None = flag(None, "EAGLE-3: norm the joined hidden states.")
    fc_norm: bool | None = flag(None, "EAGLE-3: norm each layer's hidden state.")
    norm_output: bool | None = flag(None, "EAGLE-3: feed back the normed output.")


@dataclass(frozen=True)
class DrafterOptions:
    """The suffix drafter."""

    head: HeadOptions = field(default_factory=HeadOptions)
    suffix_store_tokens: int = flag(0, "Tokens of earlier outputs that the suffix drafter keeps to match.", min=0)


@dataclass(frozen=True)
class TlsOptions:
    """TLS."""

    ssl_certfile: str | None = flag(None, "A PEM certificate chain, to serve over TLS.")
    ssl_keyfile: str | None = flag(None, "Its private key.")
    ssl_ca_certs: str | None = flag(None, "Admit only clients with a certificate from these authorities.")


@dataclass(frozen=True)
class ServerOptions:
    """Probes, logs and shutting down."""

    tls: TlsOptions = field(default_factory=TlsOptions)
    health_listen: str | None = flag(None, "A second address, with gRPC health alone and no TLS, for probes.")
    drain_seconds: float = flag(20.0, "How long SIGTERM waits for open streams.", min=0)
    linger_seconds: float = flag(0.0, "How long a service that cannot load its model says why, before it exits.", min=0)
    log_level: LogLevel = flag("info", "The least severe messages to log.")
    supervised: bool = flag(False, "Report to the parent on stdout, and exit when stdin closes.", hidden=True)
    otlp_traces_endpoint: str | None = flag(None, "Send OpenTelemetry spans here, such as http://127.0.0.1:4317.")
