"""The two names that TRL's AsyncGRPOTrainer needs replaced to run without a GPU."""

from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from trl.trainer import async_grpo_trainer


def install() -> None:
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    async_grpo_trainer._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=attend_by_segment)


def attend_by_segment(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    softmax_scale: float,
    window_size: tuple[int, int],
    softcap: float = 0,
    **_: Any,
) -> Tensor:
    """Each is [tokens, heads, width]. As in FlashAttention, a segment's last query sees its last key."""
    if softcap or window_size != (-1, -1):
        raise NotImplementedError("the stand-in for FlashAttention has no window and no softcap")
    outputs = []
    for own_queries, own_keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q = queries[slice(*own_queries)].transpose(0, 1)
        k = keys[slice(*own_keys)].transpose(0, 1)
        v = values[slice(*own_keys)].transpose(0, 1)
        visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        mixed = functional.scaled_dot_product_attention(q, k, v, visible, scale=softmax_scale, enable_gqa=True)
        outputs.append(mixed.transpose(0, 1))
    return torch.cat(outputs)
