"""Tensors that every family calls the same."""

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
LEFT_IN_FILES = ".ngram_embedding."  # in the names of tables that are read where they lie

# The parts of a checkpoint that are not the language model's: for images and sound, and for drafting.
OTHER_PARTS = (
    r"(model\.)?(vision_|visual\.|audio_|embed_(vision|audio)\.|(multi_modal|mm)_projector\.|mtp\.|medusa_head\.)"
)

# What Granite's files call its experts and their router, and what transformers calls them in memory.
GRANITE_EXPERTS = {
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".router.",
}
