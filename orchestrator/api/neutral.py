"""Fields of other servers that this one lacks, each with the values at which it does nothing."""

from typing import Any

Neutral = dict[str, tuple[Any, ...]]

_OPENAI: Neutral = {
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none", "auto"),  # with no functions, there is nothing to call
}

_VLLM: Neutral = {
    "use_beam_search": (False,),
    "early_stopping": (False,),
    "length_penalty": (1,),
    "spaces_between_special_tokens": (True,),
    "truncation_side": ("left",),
    "documents": ([],),
    "logits_processors": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "kv_transfer_params": ({},),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
}

_LLAMA_CPP: Neutral = {
    "grammar": ("",),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1,),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
    "min_keep": (0,),
    "n_probs": (0,),
    "lora": ([],),
    "timings_per_token": (False,),
    "return_progress": (False,),
}

NEUTRAL = _OPENAI | _VLLM | _LLAMA_CPP
