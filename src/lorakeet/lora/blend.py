"""The weighted sum of several adapters' updates, as one adapter whose ranks are laid end to end."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lorakeet.common.errors import AdapterError
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.pieces import have_equal_values
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.overrides import Overrides
from lorakeet.lora.weights import LoRALayerWeights


class Term(NamedTuple):
    lora: LoRALayerWeights
    factor: float  # its own scaling times its adapter's weight


def check_blendable(model: LoRAModel, base: Checkpoint) -> None:
    """Only updates that add to the base have a weighted sum. An unchanged copy of a base parameter passes."""
    if model.classifier:
        raise _refusal("a classification head")
    if model.invocation_tokens:
        raise _refusal("alora_invocation_tokens (aLoRA)")
    if any(lora.magnitude is not None for lora in model.loras.values()):
        raise _refusal("use_dora (DoRA)")
    if model.overrides.rows:
        raise _refusal("trainable_token_indices or added tokens")
    for parameter, tensor in model.overrides.parameters.items():
        original = base.tensor(str(parameter))[: len(tensor)]  # A token table may have been cut.
        if tensor.shape != original.shape:
            raise _refusal("added tokens")
        if not have_equal_values(tensor, original):
            option = "bias" if parameter.name == "bias" else "modules_to_save"
            raise _refusal(f"a replaced {parameter} ({option})")


def blend(models: Sequence[LoRAModel], weights: Sequence[float]) -> LoRAModel:
    terms: defaultdict[str, list[Term]] = defaultdict(list)
    for model, weight in zip(models, weights, strict=True):
        for name, lora in model.loras.items():
            terms[name].append(Term(lora, weight * lora.scaling))
    loras = {name: sum_updates(name, module_terms) for name, module_terms in terms.items()}
    return LoRAModel(loras=loras, overrides=Overrides(min(model.overrides.vocab_size for model in models)))


def sum_updates(module_name: str, terms: Sequence[Term]) -> LoRALayerWeights:
    if len({(lora.input_dim, lora.output_dim) for lora, _ in terms}) > 1:
        raise AdapterError(
            f"the adapters cannot be blended: their updates of {module_name} have different vocabularies"
        )
    # The largest factor stays outside the tensors, where no 16-bit type rounds or overflows it.
    scaling = max(abs(term.factor) for term in terms) or 1.0
    a = torch.cat([lora.lora_a.float() for lora, _ in terms])
    b = torch.cat([lora.lora_b.float() * (factor / scaling) for lora, factor in terms], dim=1)
    biases = [lora.bias.float() * (factor / scaling) for lora, factor in terms if lora.bias is not None]
    return LoRALayerWeights(
        module_name=module_name,
        rank=len(a),
        lora_alpha=scaling * len(a),
        lora_a=a,
        lora_b=b,
        scaling=scaling,
        bias=torch.stack(biases).sum(0) if biases else None,
    )


def _refusal(form: str) -> AdapterError:
    return AdapterError(f"it has {form}, for which a blend has no meaning; use it alone")
