"""The native kernels of recurrent layers give the same bits, however a row's tokens come."""

import pytest
import torch

from lorakeet.kernels.cpu import calls
from lorakeet.kernels.cpu.backend import NativeKernels
from tests.kernels.test_recurrent import (
    ADAPTED_ROW,
    LENGTH,
    ROWS,
    WITH_GUESSES,
    WITHOUT_GUESSES,
    ConvolutionCase,
    DeltaCase,
    Piece,
    assert_rows_match,
)


@pytest.mark.parametrize("build", calls.usable_builds())
@pytest.mark.parametrize(("make_case", "sizes"), [(ConvolutionCase, (600, 4)), (DeltaCase, (2, 18, 24, 40))])
def test_native_bits_do_not_depend_on_chunks_neighbours_or_guesses(build, make_case, sizes):
    case = make_case(NativeKernels(torch.float32, threads=3, build=build), *sizes)
    whole = case.run([{row: Piece(LENGTH)} for row in range(ROWS)], draft_tokens=0)
    assert_rows_match(case, whole, rows=[ADAPTED_ROW])
    one_by_one = [{row: Piece(1) for row in range(ROWS)}] * 20
    for schedule in (WITHOUT_GUESSES, WITH_GUESSES, one_by_one):
        for row, outputs in enumerate(case.run(schedule, draft_tokens=3)):
            assert outputs.equal(whole[row][: len(outputs)])
