"""An adapter's identity: a hash of what it computes, whatever its name, file format or key spelling."""

import hashlib
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from lorakeet.common.errors import AdapterError
from lorakeet.loading.spec import is_visual
from lorakeet.lora.assemble import Contents


def content_digest(contents: Contents, texts: Mapping[str, str]) -> str:
    """It reads every value, so this is also where NaN and infinity are refused."""
    digest = hashlib.sha256(f"{contents.invocation_tokens} {text_digest(texts)}".encode())
    for name, scaling, tensor in _tensors(contents):
        values = np.ascontiguousarray(tensor.float().numpy())
        if not np.isfinite(values).all():
            raise AdapterError(f"{name} holds NaN or infinity; did its training diverge?")
        digest.update(f"{name} {values.shape} {float(scaling)!r}".encode())
        digest.update(values.data)
    return digest.hexdigest()


def visual_digest(contents: Contents) -> str:
    """Of its changes to the image encoder alone, or empty if it has none."""
    loras = {name: lora for name, lora in contents.loras.items() if is_visual(name)}
    replaced = {key: tensor for key, tensor in contents.replaced.items() if is_visual(key[0])}
    return content_digest(Contents(0, loras, replaced), {}) if loras or replaced else ""


def text_digest(texts: Mapping[str, str]) -> str:
    digest = hashlib.sha256()
    for name, text in sorted(texts.items()):
        digest.update(f"{name} {len(text)} {text}".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _tensors(contents: Contents) -> Iterator[tuple[str, float, Tensor]]:
    for name, lora in sorted(contents.loras.items()):
        roles = {"lora_A": lora.lora_a, "lora_B": lora.lora_b, "lora_B.bias": lora.bias, "magnitude": lora.magnitude}
        yield from ((f"{name}.{role}", lora.scaling, tensor) for role, tensor in roles.items() if tensor is not None)
    for key in sorted(contents.replaced):
        yield ".".join(key), 1, contents.replaced[key]
    for name, rows in sorted(contents.rows.items()):
        yield from ((f"row {token} of {name}", 1, rows[token]) for token in sorted(rows))
