"""Draws tokens from logits. It never waits for the device, and its operations do not grow in number with the rows."""

import math
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lorakeet.executor.step.uploads import upload_together
from lorakeet.kernels.interface import EXTREME, Adjustment, Adjustments, Draws, Kernels, TokenMasks
from lorakeet.kernels.records import Integers, empty_records, flat
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import upload
from lorakeet.link.plan import Admission, Sampling

LOW_64_BITS = (1 << 64) - 1
NEVER = (1 << 31) - 1  # a position that no row reaches
NOTHING_LISTED = np.zeros((0, 2), np.int32)


class Sampler:
    """Keeps each row's settings in tables, which are written when it is admitted, in the form that the kernels read.

    Its methods take the row of each draw, and the position in it of the token to be drawn.
    """

    def __init__(self, kernels: Kernels, histories: Tensor) -> None:
        """`histories` has each row's tokens."""
        rows = len(histories)
        self._kernels = kernels
        self._histories = histories

        self._floats = np.zeros((rows, 3), np.float32)  # as in Draws
        self._top_k = np.zeros(rows, np.int32)
        self._scrambled_seeds = np.zeros(rows, np.uint64)
        self._is_random = np.zeros(rows, bool)
        self._has_cutoff = np.zeros(rows, bool)

        self._adjusted_until = np.zeros(rows, np.int64)  # the position from which a row's logits are left alone
        self._banned_until = np.zeros(rows, np.int64)  # the position from which its stop tokens may be drawn
        self._penalties = np.zeros((rows, 3), np.float32)  # as in Adjustments
        self._first_seen = np.zeros(rows, np.int32)
        self._first_output = np.zeros(rows, np.int32)
        self._biased = np.zeros(rows, np.int32)
        self._banned = np.zeros(rows, np.int32)
        self._listed = [NOTHING_LISTED] * rows

    def admit(self, admission: Admission) -> None:
        self._set_draws(admission.row, admission.sampling)
        self._set_adjustments(admission)

    def adjust(self, logits: Tensor, rows: Integers, positions: Integers) -> None:
        """Applies each request's bias, penalties and `min_tokens`, in place."""
        (draws,) = (positions < self._adjusted_until[rows]).nonzero()
        if not len(draws):
            return
        rows = rows[draws]
        ends = positions[draws]
        biased = self._biased[rows]
        banned = self._banned[rows]
        lengths = biased + banned
        listed = NOTHING_LISTED
        if np.count_nonzero(lengths):
            listed = np.concatenate([self._listed[row] for row in rows[lengths > 0].tolist()])

        records = empty_records(len(draws), Adjustment._fields)
        records["draw"] = draws
        records["row"] = rows
        records["first_seen"] = np.minimum(self._first_seen[rows], ends)
        records["first_output"] = np.minimum(self._first_output[rows], ends)
        records["end"] = ends
        records["first_listed"] = lengths.cumsum() - lengths
        records["biased"] = biased
        records["banned"] = banned * (ends < self._banned_until[rows])
        table = flat(records).reshape(len(draws), -1)
        uploaded = upload_together(logits.device, table, self._penalties[rows], listed)
        adjustments = Adjustments(uploaded[0], uploaded[1], uploaded[2], self._histories)
        self._kernels.adjust(logits, adjustments)

    def mask(self, logits: Tensor, rows: Integers, masks: Mapping[int, bytes]) -> Tensor:
        """Returns the logits without the tokens that a constraint does not allow. `masks` is by row."""
        by_draw = {draw: masks[row] for draw, row in enumerate(rows.tolist()) if row in masks}
        if not by_draw:
            return logits
        width = ceil_div(logits.shape[1], 8)
        # The masks may take megabytes, so they go straight to where the device copies from.
        staging = torch.empty((len(by_draw), width), dtype=torch.uint8, pin_memory=logits.is_cuda)
        target = staging.numpy().reshape(-1).data
        for index, bits in enumerate(by_draw.values()):
            # A mask is shorter than the logits if another row's adapter adds tokens.
            target[index * width : (index + 1) * width] = bits[:width].ljust(width, b"\0")
        draws = upload(list(by_draw), np.int32, logits.device)
        return self._kernels.mask(logits, TokenMasks(draws, staging.to(logits.device, non_blocking=True)))

    def describe_draws(self, rows: Integers, positions: Integers) -> Draws:
        """Puts each draw's settings and random key on the device."""
        integers = np.zeros((len(rows), 3), np.int32)
        any_random = bool(self._is_random[rows].any())
        if any_random:
            # A key depends on nothing else, so batching, preemption and replay change no draw.
            keys = _splitmix64(self._scrambled_seeds[rows] + positions.astype(np.uint64))
            integers[:, 0] = self._top_k[rows]
            integers[:, 1:] = keys.view(np.int32).reshape(-1, 2)  # The low half comes first.
        any_cutoff = any_random and bool(self._has_cutoff[rows].any())
        floats_on_device, integers_on_device = upload_together(self._kernels.device, self._floats[rows], integers)
        return Draws(floats_on_device, integers_on_device, any_random, any_cutoff)

    def _set_draws(self, row: int, sampling: Sampling) -> None:
        is_random = sampling.temperature != 0
        inverse_temperature = 0.0
        if is_random:
            inverse_temperature = min(max(1 / sampling.temperature, 1 / EXTREME), EXTREME)
            self._scrambled_seeds[row : row + 1] = _splitmix64(np.array([sampling.seed & LOW_64_BITS], np.uint64))
        log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
        self._floats[row] = inverse_temperature, sampling.top_p, log_min_p
        self._top_k[row] = min(sampling.top_k, NEVER)
        self._is_random[row] = is_random
        self._has_cutoff[row] = is_random and (sampling.top_k > 0 or sampling.top_p < 1)

    def _set_adjustments(self, admission: Admission) -> None:
        row = admission.row
        sampling = admission.sampling
        counts_output = bool(sampling.presence_penalty or sampling.frequency_penalty)
        counts_all = sampling.repetition_penalty != 1
        stop_tokens = list(sampling.stop_token_ids) if sampling.min_tokens else []

        first_output = admission.prompt_length if counts_output else NEVER
        if not counts_all:
            first_seen = first_output
        elif admission.embeddings:  # A prompt of embeddings has no tokens to count.
            first_seen = admission.prompt_length
        else:  # The repetition penalty counts the prompt too, as transformers' does.
            first_seen = 0
        self._first_seen[row] = first_seen
        self._first_output[row] = first_output
        self._penalties[row] = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty

        self._listed[row] = _list_tokens(sampling.logit_bias, stop_tokens)
        self._biased[row] = len(sampling.logit_bias)
        self._banned[row] = len(stop_tokens)

        banned_until = admission.prompt_length + sampling.min_tokens if stop_tokens else 0
        self._banned_until[row] = banned_until
        self._adjusted_until[row] = NEVER if counts_output or counts_all or sampling.logit_bias else banned_until


def _list_tokens(logit_bias: Mapping[int, float], stop_tokens: list[int]) -> npt.NDArray[np.int32]:
    """Returns one row's part of Adjustments.listed."""
    if not logit_bias and not stop_tokens:
        return NOTHING_LISTED
    listed = np.zeros((len(logit_bias) + len(stop_tokens), 2), np.int32)
    listed[:, 0] = [*logit_bias, *stop_tokens]
    listed[: len(logit_bias), 1] = np.array(list(logit_bias.values()), np.float32).view(np.int32)
    return listed


def _splitmix64(states: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """Scrambles 64 bits, as one step of the SplitMix64 generator does."""
    states = states + np.uint64(0x9E3779B97F4A7C15)
    states ^= states >> np.uint64(30)
    states *= np.uint64(0xBF58476D1CE4E5B9)
    states ^= states >> np.uint64(27)
    states *= np.uint64(0x94D049BB133111EB)
    states ^= states >> np.uint64(31)
    return states
