"""The sampler's uploads and launches, on the pretend GPU."""

from dataclasses import replace

import numpy as np
import torch

from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.link.plan import Admission, Sampling
from tests.executor.test_sampler import RELEASED_TOKENS, mask_of, sampler_of, seeded_case
from tests.support.pretend_gpu.install import pretend_gpu

EVERYTHING = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, logit_bias={3: 1.0})


def queue_draws(kernels, sampler, logits, positions, masks):
    rows = np.arange(len(positions))
    sampler.adjust(logits, rows, positions)
    return kernels.sample(sampler.mask(logits, rows, masks), sampler.describe_draws(rows, positions))


def test_packed_uploads_give_the_released_tokens_without_a_wait(gpu):
    logits, admissions, positions, masks = seeded_case()
    kernels = TritonKernels(torch.device("cuda"), torch.float32)
    chosen = [0, 5, 20]
    admissions = [replace(admissions[old], row=row) for row, old in enumerate(chosen)]
    sampler = sampler_of(kernels, admissions)
    logits = logits[chosen].to("cuda")
    gpu.forget()
    tokens = queue_draws(kernels, sampler, logits, np.array(positions)[chosen], dict.fromkeys(range(3), masks[0]))
    assert not gpu.waits
    assert tokens.tolist() == [RELEASED_TOKENS[old] for old in chosen]


def test_no_number_of_rows_or_tokens_adds_a_launch_or_a_variant():
    with pretend_gpu(counting=True) as gpu:
        kernels = TritonKernels(torch.device("cuda"), torch.float32)

        def run(rows, width, sampling):
            sampler = sampler_of(kernels, [Admission(row, [0] * rows, 1, sampling) for row in range(rows)])
            logits = torch.zeros(rows, width, device="cuda")
            gpu.forget()
            queue_draws(kernels, sampler, logits, np.ones(rows, int), dict.fromkeys(range(rows), mask_of([1])))

        run(2, 4096, EVERYTHING)
        launches = len(gpu.launches)
        assert len(gpu.variants) == launches == 6
        for rows, width in [(1, 5), (3, 16), (16, 128256), (17, 128259), (1, 262145), (256, 300)]:
            for sampling in (EVERYTHING, Sampling(), Sampling(temperature=1, presence_penalty=1)):
                run(rows, width, sampling)
                assert not gpu.variants
                assert len(gpu.launches) <= launches
