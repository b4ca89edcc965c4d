"""LFM2-VL's SigLIP2 tower and projector. Tiles are packed without padding, and each attends only to itself."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.layers import GeluMLP, Linear, Norm
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.interface import UNLIMITED, Heads
from lorakeet.kernels.pool import Field
from lorakeet.kernels.step import PAGE_TOKENS, Step, StepBuffers, upload
from lorakeet.link.plan import Chunk
from lorakeet.loading.spec import POSITIONS, PROJECTOR, TOWER, Vision

PROJECTOR_EPS = 1e-5


class Picture(NamedTuple):
    slot: int
    pixels: Tensor  # [height, width, 3] uint8


class TowerLayer:
    def __init__(self, weights: Weights, name: str, vision: Vision) -> None:
        self._kernels = weights.kernels
        dim = vision.hidden_size // vision.heads
        self._heads = Heads(count=vision.heads, dim=dim, scale=dim**-0.5, ahead=UNLIMITED)
        self._attention_norm = Norm(weights, f"{name}.layer_norm1", vision.norm_eps)
        self._qkv = Linear(weights, f"{name}.self_attn.qkv_proj")
        self._out = Linear(weights, f"{name}.self_attn.out_proj")
        self._mlp_norm = Norm(weights, f"{name}.layer_norm2", vision.norm_eps)
        self._mlp = GeluMLP(weights, f"{name}.mlp.fc1", f"{name}.mlp.fc2", vision.activation)

    def __call__(self, residual: Tensor, update: Tensor, scratch: Tensor, step: Step) -> Tensor:
        qkv = self._qkv(self._attention_norm(residual, update, step), step)
        update = self._out(self._kernels.attention(qkv, scratch, self._heads, step), step)
        return self._mlp(self._mlp_norm(residual, update, step), step)


class ImageEncoder:
    def __init__(self, weights: Weights, vision: Vision) -> None:
        self._kernels, self._vision, tiling = weights.kernels, vision, vision.tiling
        self._mean, self._spread = torch.tensor([tiling.image_mean, tiling.image_std], device=self._kernels.device)
        self._patches = Linear(weights, f"{TOWER}.embeddings.patch_embedding")
        self._positions, self._positions_part = (
            weights.floats(f"{POSITIONS}.weight"),
            weights.spec.modules[POSITIONS].part,
        )
        self._layers = [TowerLayer(weights, f"{TOWER}.encoder.layers.{at}", vision) for at in range(vision.layers)]
        self._norm = Norm(weights, f"{TOWER}.post_layernorm", vision.norm_eps)
        self._projector_norm = (
            Norm(weights, f"{PROJECTOR}.layer_norm", PROJECTOR_EPS) if vision.projector_norm else None
        )
        self._projector = GeluMLP(
            weights, f"{PROJECTOR}.linear_1", f"{PROJECTOR}.linear_2", vision.projector_activation
        )

    def __call__(self, pictures: Sequence[Picture], adapters: AdapterPool, depth: int | None = None) -> Tensor:
        """[tokens, the language model's width]. All layers use the same memory, so a warm-up needs a `depth` of 1."""
        vision, kernels, patch = self._vision, self._kernels, self._vision.tiling.encoder_patch_size
        grids = [(len(picture.pixels) // patch, picture.pixels.shape[1] // patch) for picture in pictures]
        slots, counts = [picture.slot for picture in pictures], list(map(math.prod, grids))
        step = self._step(slots, counts, adapters)
        page_shape = kernels.kv_page_shape(vision.heads, vision.hidden_size // vision.heads)
        scratch = torch.empty(sum(map(_pages, counts)), *page_shape, dtype=kernels.dtype, device=kernels.device)

        pixels = [_in_squares((picture.pixels - self._mean) / self._spread, patch) for picture in pictures]
        positions = [self._resized_positions(slot, grid, adapters) for slot, grid in zip(slots, grids, strict=True)]
        residual = torch.cat(positions).to(kernels.activation_dtype)
        update = self._patches(torch.cat(pixels).to(kernels.activation_dtype), step)
        for layer in self._layers[:depth]:
            update = layer(residual, update, scratch, step)
        tiles = self._norm(residual, update, step).split(counts)

        factor = vision.tiling.downsample_factor
        joined = torch.cat([_in_squares(t.unflatten(0, grid), factor) for t, grid in zip(tiles, grids, strict=True)])
        step = self._step(slots, [count // factor**2 for count in counts], adapters)
        return self._projector(self._projector_norm(joined, None, step) if self._projector_norm else joined, step)

    def _step(self, slots: list[int], counts: list[int], adapters: AdapterPool) -> Step:
        """Each tile is a row, with pages of its own."""
        pages, total = np.array([_pages(count) for count in counts]), sum(counts)
        table = upload((pages.cumsum() - pages)[:, None] + np.arange(pages.max()), np.int32, self._kernels.device)
        spans = [Chunk(slot, row, 0, count, 0, 0) for row, (slot, count) in enumerate(zip(slots, counts, strict=True))]
        shape = self._kernels.step_shape(total, len(spans), adapters.largest_rank(slots), 1, total)
        return StepBuffers(adapters.pool, table, total, rope_widths=()).prepare(spans, shape)

    def _resized_positions(self, slot: int, grid: tuple[int, int], adapters: AdapterPool) -> Tensor:
        table, side = self._positions, math.isqrt(len(self._positions))
        if slot and (address := int(adapters[slot].directory[self._positions_part, Field.DENSE])):
            table = table + adapters.pool.read(slot, address, len(table), table.shape[1])
        # Resizing is linear, so each axis is a small matrix, and the wide table goes through two products.
        down, across = (_resizing(side, length, table.device) for length in grid)
        return (across @ (down @ table.view(side, -1)).view(grid[0], side, -1)).flatten(0, 1)


def _resizing(old: int, new: int, device: torch.device) -> Tensor:
    """[new, old]"""
    identity = torch.eye(old)[None, :, None]
    resized = functional.interpolate(identity, (1, new), mode="bilinear", align_corners=False, antialias=True)
    return upload(resized[0, :, 0].T.numpy(), np.float32, device)


def _in_squares(image: Tensor, side: int) -> Tensor:
    """From [height, width, channels] to one row for each square, flattened as row, column, channel."""
    height, width, channels = image.shape
    return image.reshape(height // side, side, width // side, side, channels).transpose(1, 2).flatten(2).flatten(0, 1)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
