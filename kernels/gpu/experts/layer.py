"""Launches a mixture's kernels. The grids depend on the step's shape alone, so the host never waits for routing."""

import torch
from torch import Tensor

from lorakeet.kernels.gpu import quantized
from lorakeet.kernels.gpu.experts import routing
from lorakeet.kernels.gpu.experts.adapters import shrink_experts
from lorakeet.kernels.gpu.experts.product import multiply_experts
from lorakeet.kernels.gpu.launching import LEAST_DOT_SIZE, MOST_REGISTERS, Launch, adapter_arguments, optional
from lorakeet.kernels.gpu.segmented.layout import RANK_BLOCK
from lorakeet.kernels.interface import Weight
from lorakeet.kernels.mixture import Mixture, Stack
from lorakeet.kernels.pool import LINE
from lorakeet.kernels.row_major import RowMajorStack
from lorakeet.kernels.sizes import ceil_div, next_power_of_two, round_up
from lorakeet.kernels.step import Segments

LOW_TILE = 16
HIGH_TILE = 64  # for steps that give each expert more than a low tile's choices, on average
HIGH_QUANTIZED_TILE = 32  # Widening and scaling take registers too.
EXPERTS_FOR_A_WARP = 32
MOST_WARPS = 16
LEAST_BINS = 32  # A histogram has one for each thread of a warp.
SHRINK_BYTES = 256  # of each vector of A, that a program takes at a time
FLOAT_COLUMN_BLOCK = 64
STAGES = 3


def run(launch: Launch, x: Tensor, logits: Tensor, mixture: Mixture, segments: Segments) -> Tensor:
    layer = _Layer(launch, mixture, segments, x, all_experts=logits.shape[1])
    layer.choose(logits.contiguous())
    layer.sort()

    x = x.contiguous()
    inner = x.new_empty((layer.choice_count, mixture.gate.outputs))
    outputs = x.new_empty((layer.choice_count, mixture.down.outputs))
    layer.multiply(mixture.gate, x, inner)
    layer.multiply(mixture.up, x, inner, activates=True)
    layer.multiply(mixture.down, inner, outputs)
    return layer.combine(outputs)


def _tile_size(mixture: Mixture, mean_choices: float) -> int:
    if mean_choices <= LOW_TILE:
        return LOW_TILE
    stacks = (mixture.gate, mixture.up, mixture.down)
    is_quantized = any(isinstance(stack, RowMajorStack) and stack.weight.scaling for stack in stacks)
    return HIGH_QUANTIZED_TILE if is_quantized else HIGH_TILE


class _Layer:
    """The launches of one layer, and the scratch space between them."""

    def __init__(self, launch: Launch, mixture: Mixture, segments: Segments, x: Tensor, all_experts: int) -> None:
        self.launch = launch
        self.mixture = mixture
        self.segments = segments
        self.tokens = len(x)
        self.chosen = mixture.routing.chosen
        self.own_experts = mixture.gate.count
        self.choice_count = self.tokens * self.chosen

        padded_choices = round_up(self.tokens, routing.TOKEN_BLOCK.value) * self.chosen
        self.choices = x.new_empty(padded_choices, dtype=torch.int32)
        self.weights = x.new_empty(padded_choices, dtype=torch.float32)
        self.sorted_choices = x.new_empty(self.choice_count, dtype=torch.int32)

        self.tile = _tile_size(mixture, mean_choices=self.choice_count / all_experts)
        lone_tiles = min(self.own_experts, self.choice_count)  # Each expert may end with a tile of one choice.
        tile_room = lone_tiles + (self.choice_count - lone_tiles) // self.tile
        self.tiles = x.new_empty((tile_room, routing.TILE_FIELDS.value), dtype=torch.int32)
        self.tile_count = x.new_empty(1, dtype=torch.int32)

        rank_room = round_up(max(1, segments.rank), RANK_BLOCK.value)
        self.shrunk = x.new_empty((self.choice_count, rank_room))

    def choose(self, logits: Tensor) -> None:
        experts = logits.shape[1]
        choice_bias = self.mixture.choice_bias
        rule = self.mixture.routing
        self.launch(
            routing.choose_experts,
            grid=(ceil_div(self.tokens, routing.TOKEN_BLOCK.value),),
            logits=logits,
            choice_bias=optional(choice_bias, stand_in=self.weights),
            choices=self.choices,
            weights=self.weights,
            token_count=self.segments.token_count,
            first_expert=self.mixture.first_expert,
            EXPERTS=experts,
            OWN_EXPERTS=self.own_experts,
            EXPERT_BLOCK=next_power_of_two(experts),
            CHOSEN=self.chosen,
            CHOSEN_BLOCK=next_power_of_two(self.chosen),
            BY_SIGMOID=rule.by_sigmoid,
            HAS_CHOICE_BIAS=choice_bias is not None,
            NORMALISES=rule.normalises,
            EPS=float(rule.eps),
            SCALE=float(rule.scale),
            num_warps=min(MOST_WARPS, ceil_div(next_power_of_two(experts), EXPERTS_FOR_A_WARP)),
        )

    def sort(self) -> None:
        self.launch(
            routing.sort_choices,
            grid=(self.own_experts,),
            choices=self.choices,
            sorted_choices=self.sorted_choices,
            tiles=self.tiles,
            tile_count=self.tile_count,
            choice_count=len(self.choices),
            tile_size=self.tile,
            OWN_EXPERTS=self.own_experts,
            BINS=max(LEAST_BINS, next_power_of_two(self.own_experts + 1)),
        )

    def multiply(self, stack: Stack, x: Tensor, y: Tensor, activates: bool = False) -> None:
        """`x` has a row for each token, or for each choice."""
        assert isinstance(stack, RowMajorStack)
        shared = {
            "x": x,
            "shrunk": self.shrunk,
            "rank_room": self.shrunk.shape[1],
            "sorted_choices": self.sorted_choices,
            "tiles": self.tiles,
            "tile_count": self.tile_count,
            "token_slots": self.segments.slots,
            "module": stack.module,
            **adapter_arguments(self.segments.pool),
            "INPUTS": stack.inputs,
            "CHOSEN": self.chosen,
            "CHOICES_OF_ROW": self.choice_count // len(x),
            "TILE": self.tile,
            "num_stages": STAGES,
            "maxnreg": MOST_REGISTERS,
        }
        if self.segments.rank:
            self.launch(shrink_experts, grid=(len(self.tiles),), **shared, LINES=SHRINK_BYTES // (LINE * x.itemsize))

        clamp = self.mixture.clamp if activates else None
        weight = stack.weight
        output_block = quantized.ROW_BLOCK.value * quantized.rows_in_byte(weight.scaling)
        column_block = _column_block(weight, self.tile, x.dtype)
        is_thin = self.tile * column_block < quantized.LEAST_INPUTS_FOR_4_WARPS and x.dtype != torch.float32
        self.launch(
            multiply_experts,
            grid=(len(self.tiles), ceil_div(stack.outputs, output_block)),
            **shared,
            y=y,
            **self._matrix_arguments(weight),
            bias=optional(weight.bias, stand_in=y),
            HAS_BIAS=weight.bias is not None,
            ACTIVATES=activates,
            LIMIT=float(clamp.limit) if clamp else None,
            SHARPNESS=float(clamp.sharpness) if clamp else None,
            OUTPUT_BLOCK=output_block,
            COLUMN_BLOCK=column_block,
            num_warps=2 if is_thin else 4,
        )

    def combine(self, outputs: Tensor) -> Tensor:
        width = outputs.shape[1]
        y = outputs.new_empty((self.tokens, width))
        self.launch(
            routing.combine_experts,
            grid=(self.tokens, ceil_div(width, routing.COMBINE_BLOCK.value)),
            outputs=outputs,
            choices=self.choices,
            weights=self.weights,
            y=y,
            WIDTH=width,
            OWN_EXPERTS=self.own_experts,
            CHOSEN=self.chosen,
        )
        return y

    def _matrix_arguments(self, weight: Weight) -> dict[str, object]:
        scaling = weight.scaling
        if scaling is not None:
            return quantized.matrix_arguments(weight, scaling) | {
                "order": optional(scaling.order, stand_in=self.choices),
                "HAS_ORDER": scaling.order is not None,
            }
        return {
            **dict.fromkeys(("values", "scales", "offsets", "order", "table"), weight.data),
            "OUTPUTS": weight.outputs,
            "COLUMNS": weight.inputs,
            "GROUP": None,
            "CODE": None,
            "ROWS_IN_BYTE": 1,
            "HAS_OFFSETS": False,
            "HAS_ORDER": False,
        }


def _column_block(weight: Weight, tile: int, dtype: torch.dtype) -> int:
    if weight.scaling is not None:
        return quantized.choose_column_block(quantized.TileSizes(), weight.scaling, tile, dtype)
    return LEAST_DOT_SIZE if dtype == torch.float32 else FLOAT_COLUMN_BLOCK
