"""One name for each module, however a checkpoint or an adapter spells it.

Adapters' digests hash these names, so they must never change.
"""

import re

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
# Other tools' names for parts of a layer, with transformers' own.
RESPELLINGS = [
    (re.compile(r"\.block_sparse_moe\b"), ".mlp"),
    (re.compile(r"(\.experts(\.\d+)?)\.w1\b"), r"\1.gate_proj"),
    (re.compile(r"(\.experts(\.\d+)?)\.w3\b"), r"\1.up_proj"),
    (re.compile(r"(\.experts(\.\d+)?)\.w2\b"), r"\1.down_proj"),
    (re.compile(r"\.experts\.(gate_up_proj|down_proj)s\.(\d+)\b"), r".experts.\2.\1"),  # Unsloth's gpt-oss
    (re.compile(r"\.router\.linear\b"), ".router"),  # Unsloth's gpt-oss
    (re.compile(r"^(model\.layers\.\d+)\.attn\b"), r"\1.self_attn"),  # Tinker's gpt-oss
]


def module_name(path: str) -> str:
    """The name of a module or of its tensor, without the levels that tools add."""
    segments = [segment for segment in path.split(".") if segment not in WRAPPERS and segment not in OPTIONAL_LEVELS]
    while segments and segments[0] in PREFIXES:
        del segments[0]
    if segments[:1] == [HEAD]:
        return ".".join(segments)
    name = ".".join([DECODER, *segments])
    for spelling, usual in RESPELLINGS:
        name = spelling.sub(usual, name)
    return name
