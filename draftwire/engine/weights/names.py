"""Tensors that every family calls the same."""

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
LEFT_IN_FILES = ".ngram_embedding."  # in the names of tables that are read where they lie

# The parts of a checkpoint that are not the language model's: for images and sound, and for drafting.
TOWER = r"(model\.)?(vision_|visual\.|embed_vision\.|(multi_modal|mm)_projector\.|connector\.)"
OTHER_PARTS = rf"({TOWER}|(model\.)?(audio_|embed_audio\.|mtp\.|medusa_head\.))"

# What Granite's files call its experts and their router, and what transformers calls them in memory.
GRANITE_EXPERTS = {
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".router.",
}
