"""Which module each of a GGUF file's tensors belongs to."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import gguf

from lorakeet.loading.gguf_file.header import Entry, Header
from lorakeet.models.architecture import Architecture
from lorakeet.models.gguf_metadata import ROPE_TENSORS
from lorakeet.models.modules import Kind, Module, Scope
from lorakeet.models.parts import GatedDeltaNet
from lorakeet.models.parts.experts import GATE_UP

IN_A_BLOCK = re.compile(r"blk\.([0-9]+)\.(\w+)(.*)", re.DOTALL)  # its number, a module, and an ending such as ".bias"
# The converter may write several modules as one tensor, with their rows in this order.
JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def block_of(name: str) -> int | None:
    match = IN_A_BLOCK.fullmatch(name)
    return int(match[1]) if match else None


def delta_nets(architecture: Architecture) -> Iterator[tuple[int, GatedDeltaNet, Scope]]:
    for index, layer in enumerate(architecture.layers):
        for residual in layer:
            if isinstance(residual.branch, GatedDeltaNet):
                yield index, residual.branch, architecture.stack.scope_of(index)


def modules_by_gguf_name(header: Header, architecture: Architecture) -> dict[str, str]:
    """The names of modules by their GGUF names, from the table that llama.cpp's converter uses."""
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(kinds[header.architecture], len(architecture.layers))
    names = list(architecture.modules)
    for attention, scope in architecture.stack.attentions():
        names += attention.unused_paths(scope)
    names += [part.stack(scope, GATE_UP).name for part, scope in architecture.mixtures.values()]
    gguf_names = {name: table.get_name(name) for name in names}
    return {gguf_name: name for name, gguf_name in gguf_names.items() if gguf_name}


def named_entries(header: Header, architecture: Architecture) -> Iterator[tuple[str, Entry]]:
    """The tensors that the model runs, under transformers' names. One that belongs to no module keeps its own."""
    module_names = modules_by_gguf_name(header, architecture)
    modules = {key: architecture.modules[name] for key, name in module_names.items() if name in architecture.modules}
    weight_names = {f"{key}.weight": module.weight_name for key, module in modules.items()}
    for index, delta_net, scope in delta_nets(architecture):
        weight_names[f"blk.{index}.ssm_a"] = delta_net.decay_log(scope).weight_name
        weight_names[f"blk.{index}.ssm_dt.bias"] = delta_net.step_bias(scope).weight_name
    for key, module in modules.items():
        if module.kind is Kind.VECTOR:  # Some are written as a bias.
            weight_names[f"{key}.bias"] = module.weight_name

    for whole_name, whole in _entries_that_run(header, architecture):
        for name, entry in _parts(whole_name, whole, modules):
            owner, dot, parameter = name.rpartition(".")
            yield weight_names.get(name, f"{module_names.get(owner, owner)}{dot}{parameter}"), entry


def expert_entries(name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Cuts the tensor of a stack into one for each expert."""
    block, projection, parameter = name.rsplit(".", 2)
    for expert in range(entry.shape[0]):
        yield f"{block}.{expert}.{projection}.{parameter}", replace(_rows(entry, expert, 1), shape=entry.shape[1:])


def _entries_that_run(header: Header, architecture: Architecture) -> Iterator[tuple[str, Entry]]:
    """Leaves out RoPE's parameters, and the blocks past the layers, which predict further tokens."""
    predicting_blocks = range(len(architecture.layers), int(header.fields[f"{header.architecture}.block_count"]))
    for name, entry in header.entries.items():
        block = block_of(name)
        if block is not None and block in predicting_blocks:
            continue
        if name not in ROPE_TENSORS:
            yield name, entry


def _parts(name: str, entry: Entry, modules: Mapping[str, Module]) -> list[tuple[str, Entry]]:
    """Cuts a joined tensor into one for each module. Any other tensor is its own only part."""
    match = IN_A_BLOCK.fullmatch(name)
    if not match:
        return [(name, entry)]
    block, kind, ending = match.groups()
    owners = [f"blk.{block}.{part}" for part in JOINED.get(kind, ())]
    held = [owner for owner in owners if owner in modules]
    if not held or f"blk.{block}.{kind}" in modules or ending not in (".weight", ".bias"):
        return [(name, entry)]

    # A layer that reads another's keys and values has only the first module, and the other rows are spare.
    needed_rows = sum(modules[owner].outputs for owner in held)
    spare_rows = entry.shape[0] - needed_rows
    if spare_rows < 0 or (spare_rows and len(held) > 1):
        raise ValueError(f"{name} has {entry.shape[0]} rows, but the config needs {needed_rows}")
    parts = []
    first_row = 0
    for owner in held:
        parts.append((f"{owner}{ending}", _rows(entry, first_row, modules[owner].outputs)))
        first_row += modules[owner].outputs
    return parts


def _rows(entry: Entry, first: int, count: int) -> Entry:
    row_bytes = entry.size // entry.shape[0]
    shape = (count, *entry.shape[1:])
    return replace(entry, shape=shape, offset=entry.offset + first * row_bytes, size=count * row_bytes)
