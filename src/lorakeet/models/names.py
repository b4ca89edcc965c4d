"""One name for each module, however a checkpoint or an adapter spells it.

Adapters' digests hash these names, so they must never change.
"""

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
DECODER = "model"
LAYERS = "model.layers"

# What torch.compile, FSDP, activation checkpointing and DDP put around a module.
WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "module"}
# Only some versions of transformers have this level inside a vision tower.
OPTIONAL_LEVELS = {"vision_model"}
# What PEFT and multimodal checkpoints put before the decoder.
PREFIXES = {"base_model", "model", "language_model"}


def module_name(path: str) -> str:
    """The name of a module or of its tensor, without the levels that tools add."""
    segments = [segment for segment in path.split(".") if segment not in WRAPPERS and segment not in OPTIONAL_LEVELS]
    while segments and segments[0] in PREFIXES:
        del segments[0]
    if segments[:1] == [HEAD]:
        return ".".join(segments)
    return ".".join([DECODER, *segments])
