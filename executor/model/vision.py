"""Runs an image encoder. Tiles are packed without padding, and each attends only to itself."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.layers.basics import Linear, Norm, Pass
from lorakeet.executor.model.layers.mlp import MLP
from lorakeet.executor.model.layers.residual import Layer
from lorakeet.executor.model.state import Cache, Caches
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.pool import Field
from lorakeet.kernels.step import PAGE_TOKENS, Step, StepBuffers, upload
from lorakeet.link.chunks import Chunk
from lorakeet.models.vision import Vision


class TilePixels(NamedTuple):
    slot: int  # of its request's adapter
    pixels: Tensor  # [height, width, 3] uint8


class Grid(NamedTuple):
    """A tile's size in patches."""

    rows: int
    columns: int


class ImageEncoder:
    def __init__(self, weights: Weights, vision: Vision) -> None:
        weights = replace(weights, fp8_cache=False)  # The tower's keys and values last for only one layer.
        self._kernels = weights.kernels
        self._tiling = vision.tiling
        self._pixel_mean = torch.tensor(vision.tiling.pixel_mean, device=self._kernels.device)
        self._pixel_std = torch.tensor(vision.tiling.pixel_std, device=self._kernels.device)

        self._patch_embedding = Linear(weights, vision.patch_embedding)
        self._positions = weights.float_weight(vision.position_embedding)
        self._positions_entry = weights.directory_index(vision.position_embedding)
        self._layers = [Layer(weights, vision.stack, index) for index in range(len(vision.layers))]
        self._final_norm = Norm(weights, vision.final_norm, vision.final_norm.module(vision.tower_scope))

        self._projector_norm: Norm | None = None
        if vision.projector_norm:
            module = vision.projector_norm.module(vision.projector_scope)
            self._projector_norm = Norm(weights, vision.projector_norm, module)
        self._projector = MLP(weights, vision.projector, vision.projector_scope)

    def __call__(self, tiles: Sequence[TilePixels], adapters: AdapterPool, depth: int | None = None) -> Tensor:
        """[tokens, the decoder's width]. All layers use the same memory, so a warm-up needs a `depth` of only 1."""
        patches = self._run_tower(tiles, adapters, depth)
        factor = self._tiling.downsample_factor
        tokens = [_in_squares(tile_patches, factor) for tile_patches in patches]
        step = self._step(tiles, [len(tile_tokens) for tile_tokens in tokens], adapters)
        joined = torch.cat(tokens)
        if self._projector_norm:
            joined = self._projector_norm(joined, None, step)
        return self._projector(joined, Pass(step, caches={}))

    def _run_tower(self, tiles: Sequence[TilePixels], adapters: AdapterPool, depth: int | None) -> list[Tensor]:
        """Returns [rows, columns, the tower's width] for each tile."""
        side = self._tiling.encoder_patch_size
        grids = [Grid(tile.pixels.shape[0] // side, tile.pixels.shape[1] // side) for tile in tiles]
        counts = [grid.rows * grid.columns for grid in grids]
        step = self._step(tiles, counts, adapters)
        caches = self._scratch_caches(sum(_pages(count) for count in counts), step.page_table)

        dtype = self._kernels.activation_dtype
        patches = [_in_squares((tile.pixels - self._pixel_mean) / self._pixel_std, side) for tile in tiles]
        positions = [
            self._resized_positions(tile.slot, grid, adapters) for tile, grid in zip(tiles, grids, strict=True)
        ]
        residual = torch.cat(positions).to(dtype)
        update = self._patch_embedding(torch.cat(patches).to(dtype), step)
        for layer in self._layers[:depth]:
            update = layer(residual, update, Pass(step, caches))
        by_tile = self._final_norm(residual, update, step).split(counts)
        return [features.unflatten(0, grid) for features, grid in zip(by_tile, grids, strict=True)]

    def _scratch_caches(self, pages: int, page_table: Tensor) -> Caches:
        """Layers whose pages have one shape share them, since each overwrites them before it attends."""
        states = {path: state for layer in self._layers for path, state in layer.states.items()}
        scratch = {
            state: torch.empty(pages, *state.shape, dtype=state.dtype, device=self._kernels.device)
            for state in set(states.values())
        }
        return {path: Cache(scratch[state], page_table) for path, state in states.items()}

    def _step(self, tiles: Sequence[TilePixels], counts: list[int], adapters: AdapterPool) -> Step:
        """Each tile is a row of `count` tokens, with pages of its own."""
        pages = np.array([_pages(count) for count in counts])
        first_pages = pages.cumsum() - pages
        page_table = upload(first_pages[:, None] + np.arange(pages.max()), np.int32, self._kernels.device)
        chunks = [
            Chunk(slot=tile.slot, row=row, start=0, count=count, scored=0, samples=0)
            for row, (tile, count) in enumerate(zip(tiles, counts, strict=True))
        ]
        tokens = sum(counts)
        rank = adapters.largest_rank(tile.slot for tile in tiles)
        shape = self._kernels.step_shape(tokens, len(chunks), rank, group=1, max_tokens=tokens)
        return StepBuffers(adapters.pool, page_table, tokens, rope_widths=()).prepare(chunks, shape)

    def _resized_positions(self, slot: int, grid: Grid, adapters: AdapterPool) -> Tensor:
        table = self._adapted_positions(slot, adapters)
        side = math.isqrt(len(table))
        # Resizing is linear, so each axis is a small matrix, and the wide table goes through two products.
        vertical = _resizing(side, grid.rows, table.device)
        horizontal = _resizing(side, grid.columns, table.device)
        rows = (vertical @ table.view(side, -1)).view(grid.rows, side, -1)
        return (horizontal @ rows).flatten(0, 1)

    def _adapted_positions(self, slot: int, adapters: AdapterPool) -> Tensor:
        if not slot:
            return self._positions
        address = int(adapters[slot].directory[self._positions_entry, Field.DENSE])
        if not address:
            return self._positions
        count, width = self._positions.shape
        return self._positions + adapters.pool.read(slot, address, count, width)


def _resizing(old: int, new: int, device: torch.device) -> Tensor:
    """The [new, old] matrix of antialiased bilinear resizing along one axis."""
    identity = torch.eye(old)[None, :, None]
    resized = functional.interpolate(identity, (1, new), mode="bilinear", align_corners=False, antialias=True)
    return upload(resized[0, :, 0].T.numpy(), np.float32, device)


def _in_squares(image: Tensor, side: int) -> Tensor:
    """From [height, width, channels] to one row for each square, flattened as row, column, channel."""
    height, width, channels = image.shape
    squares = image.reshape(height // side, side, width // side, side, channels).transpose(1, 2)
    return squares.flatten(2).flatten(0, 1)


def _pages(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)
