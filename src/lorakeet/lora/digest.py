"""An adapter's identity: a hash of what it computes, whatever its name, file format or key spelling.

State folders store digests, so nothing that is hashed here may change.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.common.errors import AdapterError
from lorakeet.loading.pieces import pieces
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.overrides import Parameters, Rows
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.architecture import Architecture
from lorakeet.models.parts.experts import EXPERTS


class Hashed(NamedTuple):
    name: str
    tensor: Tensor
    scaling: float = 1


def content_digest(model: LoRAModel, texts: Mapping[str, str]) -> str:
    """It reads every value, so this is also where NaN and infinity are refused."""
    overrides = model.overrides
    tensors = chain(
        _of_loras(model.loras),
        _of_parameters(overrides.parameters),
        _of_rows(overrides.rows),
        _of_table_factors(overrides.table_factors),
    )
    if model.classifier:
        tensors = chain(tensors, [Hashed("score", model.classifier.weight)])
        texts = {**texts, "classifier": model.classifier.describe()}
    return _digest(tensors, model.invocation_tokens, texts)


def visual_digest(model: LoRAModel, architecture: Architecture) -> str:
    """The digest of its changes to the image encoder alone, which is empty if it has none."""
    visual = architecture.visual_modules
    loras = {name: lora for name, lora in model.loras.items() if name in visual}
    parameters = {key: tensor for key, tensor in model.overrides.parameters.items() if key.module in visual}
    if not loras and not parameters:
        return ""
    return _digest(chain(_of_loras(loras), _of_parameters(parameters)), invocation_tokens=(), texts={})


def text_digest(texts: Mapping[str, str]) -> str:
    digest = hashlib.sha256()
    for name, text in sorted(texts.items()):
        digest.update(f"{name} {len(text)} {text}".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _digest(tensors: Iterable[Hashed], invocation_tokens: tuple[int, ...], texts: Mapping[str, str]) -> str:
    digest = hashlib.sha256(f"{invocation_tokens} {text_digest(texts)}".encode())
    # Experts may share a tensor, so each of theirs stands as its own hash, which is taken once.
    expert_hashes: dict[int, bytes] = {}
    for name, tensor, scaling in tensors:
        digest.update(f"{name} {tuple(tensor.shape)} {float(scaling)!r}".encode())
        if f".{EXPERTS}." not in name:
            _add_values(digest, name, tensor)
            continue
        if id(tensor) not in expert_hashes:
            own = hashlib.sha256()
            _add_values(own, name, tensor)
            expert_hashes[id(tensor)] = own.digest()
        digest.update(expert_hashes[id(tensor)])
    return digest.hexdigest()


def _add_values(digest: "hashlib._Hash", name: str, tensor: Tensor) -> None:
    for piece in pieces(tensor):
        values = np.ascontiguousarray(piece.float().numpy())
        if not np.isfinite(values).all():
            raise AdapterError(f"{name} holds NaN or infinity; did its training diverge?")
        digest.update(values.data)


def _of_loras(loras: Mapping[str, LoRALayerWeights]) -> Iterator[Hashed]:
    for name, lora in sorted(loras.items()):
        roles = {"lora_A": lora.lora_a, "lora_B": lora.lora_b, "lora_B.bias": lora.bias}
        for role, tensor in roles.items():
            if tensor is not None:
                yield Hashed(f"{name}.{role}", tensor, lora.scaling)
        if lora.magnitude is not None:
            yield Hashed(f"{name}.magnitude", lora.magnitude, lora.scaling * lora.norm_factor)


def _of_parameters(parameters: Parameters) -> Iterator[Hashed]:
    for parameter in sorted(parameters):
        yield Hashed(str(parameter), parameters[parameter])


def _of_rows(rows: Rows) -> Iterator[Hashed]:
    for table in sorted(rows):
        for token in sorted(rows[table]):
            yield Hashed(f"row {token} of {table}", rows[table][token])


def _of_table_factors(factors: Mapping[str, float]) -> Iterator[Hashed]:
    for table in sorted(factors):
        yield Hashed(f"factor of {table}", torch.tensor([factors[table]]))
