"""The weighted sum of several adapters' updates, as one adapter whose ranks are laid end to end."""

from collections.abc import Sequence

import torch

from lorakeet.common.errors import AdapterError
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.lora.assemble import Contents
from lorakeet.lora.weights import LoRALayerWeights


def check_blendable(contents: Contents, base: Checkpoint) -> None:
    """Only updates that add to the base have a weighted sum."""
    if contents.invocation_tokens:
        raise _refusal("alora_invocation_tokens (aLoRA)")
    if any(lora.magnitude is not None for lora in contents.loras.values()):
        raise _refusal("use_dora (DoRA)")
    if contents.rows:
        raise _refusal("trainable_token_indices or added tokens")
    for (name, parameter), tensor in contents.replaced.items():
        original = base.tensor(f"{name}.{parameter}")
        if tensor.shape != original.shape:
            raise _refusal("added tokens")
        if not tensor.float().equal(original.float()):
            raise _refusal(f"a replaced {name}.{parameter} ({'bias' if parameter == 'bias' else 'modules_to_save'})")


def blend(adapters: Sequence[tuple[Contents, float]]) -> Contents:
    terms: dict[str, list[tuple[LoRALayerWeights, float]]] = {}
    for contents, weight in adapters:
        for name, lora in contents.loras.items():
            terms.setdefault(name, []).append((lora, weight * lora.scaling))
    blended = Contents(adapters[0][0].vocab_size)
    for name, loras in terms.items():
        # The largest factor stays outside the tensors, where no 16-bit type rounds or overflows it.
        scaling = max(abs(factor) for _, factor in loras) or 1.0
        a = torch.cat([lora.lora_a.float() for lora, _ in loras])
        b = torch.cat([lora.lora_b.float() * (factor / scaling) for lora, factor in loras], dim=1)
        biases = [lora.bias.float() * (factor / scaling) for lora, factor in loras if lora.bias is not None]
        bias = torch.stack(biases).sum(0) if biases else None
        blended.loras[name] = LoRALayerWeights(name, len(a), scaling * len(a), a, b, scaling, bias)
    return blended


def _refusal(form: str) -> AdapterError:
    return AdapterError(f"it has {form}, for which a blend has no meaning; use it alone")
