"""From requests' settings to tokens, on every back end, against definitions that take one token at a time."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from lorakeet.executor.step.sampler import Sampler
from lorakeet.kernels.interface import NO_TOKEN
from lorakeet.kernels.reference import ReferenceKernels
from lorakeet.link.plan import Admission, Handle, Sampling

F32 = np.float32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # Its interpreter reports every overflow.


def triton_kernels():
    from lorakeet.kernels.gpu.backend import TritonKernels

    return TritonKernels(torch.device(DEVICE), torch.float32)


@pytest.fixture(params=["reference", "native", "triton"])
def kernels(request):
    if request.param == "reference":
        return ReferenceKernels(torch.device("cpu"), torch.float32)
    if request.param == "native":
        from lorakeet.kernels.cpu.backend import NativeKernels  # A GPU's machine may lack cffi.

        return NativeKernels(torch.float32, threads=2)
    return triton_kernels()


def sampler_of(kernels, admissions):
    """Each row was another request's before, of which nothing may remain."""
    context = max(len(admission.tokens) for admission in admissions)
    histories = torch.zeros(len(admissions), context, dtype=torch.int32)
    for admission in admissions:
        histories[admission.row, : len(admission.tokens)] = torch.tensor(admission.tokens)
    sampler = Sampler(kernels, histories.to(kernels.device))
    earlier = Sampling(3, 0.1, 2, 0.9, 1, 5.0, 5.0, 5.0, {0: 99.0}, 9999, frozenset({1}))
    for admission in admissions:
        sampler.admit(Admission(admission.row, [0], 1, earlier))
        sampler.admit(admission)
    return sampler


def draw(kernels, logits, admissions, positions, masks=None):
    sampler = sampler_of(kernels, admissions)
    rows = np.arange(len(admissions))
    positions = np.array(positions)
    logits = logits.to(kernels.device, copy=True)
    sampler.adjust(logits, rows, positions)
    logits = sampler.mask(logits, rows, masks or {})
    return kernels.sample(logits, sampler.describe_draws(rows, positions)).tolist()


def mask_of(tokens):
    return sum(1 << token for token in tokens).to_bytes(max(tokens) // 8 + 1, "little")


@np.errstate(all="ignore")
def adjusted(logits, admission, position):
    sampling = admission.sampling
    output = admission.tokens[admission.prompt_length : position]
    seen = output if admission.embeddings else admission.tokens[:position]
    logits = logits.copy()

    def change(token, value):
        if logits[token] != -math.inf:
            logits[token] = np.clip(value, -1e30, 1e30)

    for token, bias in sampling.logit_bias.items():
        change(token, logits[token] + F32(bias))
    if sampling.repetition_penalty != 1:
        penalty = F32(sampling.repetition_penalty)
        for token in set(seen):
            change(token, logits[token] / penalty if logits[token] > 0 else logits[token] * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in Counter(output).items():
            change(token, logits[token] - F32(sampling.presence_penalty) - F32(sampling.frequency_penalty) * F32(count))
    if len(output) < sampling.min_tokens:
        logits[list(sampling.stop_token_ids)] = -math.inf
    return logits


def random_admission(rng, row, width):
    prompt_length = rng.choice([1, 30, 1100])
    tokens = rng.choices(range(width), k=prompt_length) + rng.choices(range(40), k=rng.choice([3, 9, 1100]))
    biased = rng.sample(range(width), rng.choice([0, 0, 5, 1100]))
    sampling = Sampling(
        repetition_penalty=rng.choice([1, 1, 1.3, 0.7, 1e-44, 3e38]),
        presence_penalty=rng.choice([0, 0, 0.6, -3e38]),
        frequency_penalty=rng.choice([0, 0, 0.1, -3e38]),
        logit_bias={token: rng.choice([0.3, -100, -math.inf, 3e38]) for token in biased},
        min_tokens=rng.choice([0, 2, 8, 2000]),
        stop_token_ids=frozenset(rng.sample(range(width), rng.choice([0, 3, 1100]))),
    )
    embeddings = rng.choice([None, None, Handle(0, "float32", (prompt_length, 8))])
    return Admission(row, tokens, prompt_length, sampling, embeddings)


def test_adjustments_give_the_very_bits_of_their_definition(kernels):
    """Each row has several draws, as with a draft, and each must ignore the tokens from its own position on."""
    rng = random.Random(0)
    width = 1203
    admissions = [random_admission(rng, row, width) for row in range(24)]
    admissions[0] = Admission(0, [1, 2, 3, 4], 1, Sampling())
    targets = [(each.row, len(each.tokens) - back) for each in reversed(admissions) for back in (3, 1)]
    logits = 4 * np.random.default_rng(0).standard_normal((len(targets), width), F32)
    logits[:, :4] = [-math.inf, math.nan, 0, math.inf]
    expected = [adjusted(own, admissions[row], position) for own, (row, position) in zip(logits, targets, strict=True)]

    actual = torch.zeros(len(targets), width + 5, device=kernels.device)[:, :width]  # The head may pad its rows.
    actual.copy_(torch.from_numpy(logits))
    sampler_of(kernels, admissions).adjust(actual, *np.array(targets).T)
    np.testing.assert_array_equal(actual.cpu().numpy(), expected)


@pytest.mark.parametrize("width", [4112, 4203])
def test_masks_ban_all_other_tokens_and_outrank_bans(kernels, width):
    """Masks may be shorter or longer than the logits."""
    allowed = {0: range(3, 100, 7), 2: range(0, width + 30, 3), 3: [width - 1], 1: [5]}
    rows = [3, 4, 0, 2]
    logits = torch.randn(len(rows), width)
    logits[:, 3] = -math.inf
    expected = logits.clone()
    for own, row in zip(expected, rows, strict=True):
        if row in allowed:
            own[3] = -1e38
            own[sorted(set(range(width)) - set(allowed[row]))] = -math.inf

    sampler = Sampler(kernels, torch.zeros(5, 1, dtype=torch.int32))
    masks = {row: mask_of(tokens) for row, tokens in allowed.items()}
    actual = sampler.mask(logits.to(kernels.device), np.array(rows), masks).cpu()
    assert actual[:, :width].equal(expected)
    assert (actual[:, width:] == -math.inf).all()


def test_a_mask_does_not_hide_logits_that_are_not_numbers(kernels):
    logits = torch.zeros(3, 20)
    logits[0, 9] = math.nan
    logits[1, 9] = math.inf
    admissions = [Admission(row, [0], 1, Sampling()) for row in range(3)]
    assert draw(kernels, logits, admissions, [1] * 3, dict.fromkeys(range(3), mask_of([4]))) == [NO_TOKEN, NO_TOKEN, 4]


def seeded_case():
    settings = [
        {"temperature": 1},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 2, "top_k": 40},
        {"temperature": 2, "top_k": 2**32 - 1, "min_p": 0.1},
        {"temperature": 3, "top_k": 50, "top_p": 0.8, "repetition_penalty": 1.5},
        {"temperature": 1, "frequency_penalty": -0.4, "presence_penalty": 1, "logit_bias": {7: 6.0}},
    ]
    seeds = [0, 1, 2**63, 2**64 - 1]
    samplings = [Sampling(seed=seed, **each) for each in settings for seed in seeds]
    admissions = [Admission(row, [at * at % 61 for at in range(99)], 20, each) for row, each in enumerate(samplings)]
    logits = 4 * torch.arange(len(admissions) * 500, dtype=torch.float64).square().sin().float().view(-1, 500)
    positions = [20 + 3 * row for row in range(len(admissions))]
    masks = {row: mask_of(range(1, 300, 2)) for row in range(0, len(admissions), 5)}
    return logits, admissions, positions, masks


RELEASED_TOKENS = [259, 37, 142, 44, 191, 27, 493, 312, 486, 482, 109, 404]
RELEASED_TOKENS += [343, 402, 490, 123, 156, 327, 144, 449, 187, 7, 262, 183]


def test_a_seed_gives_the_tokens_that_it_gave_in_earlier_releases(kernels):
    assert draw(kernels, *seeded_case()) == RELEASED_TOKENS


def kept_tokens(logits, sampling):
    """In float64, by sorting."""
    scaled = (logits.double() - logits.max()) / sampling.temperature
    ordered = scaled.sort(descending=True).values
    if 0 < sampling.top_k < len(ordered):
        ordered = ordered[ordered >= ordered[sampling.top_k - 1]]
    if sampling.top_p < 1:
        shares = ordered.softmax(0)
        ordered = ordered[shares.cumsum(0) - shares < sampling.top_p]
    return (scaled >= ordered[-1]) & (scaled.exp() >= sampling.min_p) & scaled.isfinite()


def shapes_of_logits(width):
    normal = torch.randn(width, generator=torch.Generator().manual_seed(1))
    sparse = torch.full((width,), -math.inf)
    sparse[5::300] = normal[5::300]
    wide = 90 * normal
    wide[:9] = -1e30
    return {
        "bell": normal,
        "tied": (3 * normal).round(),
        "level": torch.zeros(width),
        "sparse": sparse,
        "wide": wide,
    }


CUTOFFS = [
    Sampling(temperature=1, top_p=0.9),
    Sampling(temperature=30, top_p=0.3, min_p=0.5),
    Sampling(temperature=40, top_k=37),
    Sampling(temperature=8, top_k=700, top_p=0.6),
]


def mix(bits):
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def key_that_favours(token):
    """Returns a key under which `token` gets the most noise that there is."""
    all_ones_unmixed = np.array([0x331DA083], np.uint32)
    assert mix(all_ones_unmixed) == 0xFFFFFFFF
    return [0, int((mix(np.array([token], np.uint32)) ^ all_ones_unmixed).view(np.int32)[0])]


@pytest.mark.parametrize("shape", list(shapes_of_logits(9)))
def test_cutoffs_fall_exactly_where_sorting_puts_them(kernels, shape, monkeypatch):
    """The noise favours the last kept token in one draw, and the first dropped one in another.

    On the Triton back end, rows have several parts, and some brackets outgrow their list.
    """
    if kernels.name == "triton":
        monkeypatch.setattr("lorakeet.kernels.gpu.sampling.MOST_LISTED", 2064)
    logits = shapes_of_logits(6000)[shape]
    cases = []
    for sampling in CUTOFFS:
        is_kept = kept_tokens(logits, sampling)
        last_kept = int(logits.where(is_kept, math.inf).argmin())
        first_dropped = int(logits.where(~is_kept, -math.inf).argmax())
        cases += [(sampling, is_kept, last_kept), (sampling, is_kept, first_dropped)]

    admissions = [Admission(row, [0], 1, sampling) for row, (sampling, _, _) in enumerate(cases)]
    draws = sampler_of(kernels, admissions).describe_draws(np.arange(len(cases)), np.ones(len(cases), int))
    draws.integers[:, 1:] = torch.tensor([key_that_favours(token) for _, _, token in cases])
    tokens = kernels.sample(logits.repeat(len(cases), 1).to(kernels.device), draws).tolist()
    for token, (sampling, is_kept, favoured) in zip(tokens, cases, strict=True):
        assert is_kept[token], sampling
        assert (token == favoured) == is_kept[favoured], sampling


def test_the_parts_of_a_wide_row_join_to_the_reference(monkeypatch):
    """One part has several blocks, and one is cut short. Of tokens that tie, a greedy draw takes the first."""
    monkeypatch.setattr("lorakeet.kernels.gpu.sampling.size_of_parts", lambda _: 8192)
    logits = shapes_of_logits(8300)["bell"].repeat(4, 1)
    logits[0, [700, 5000, 8299]] = 9
    logits[1, 8299] = 9
    samplings = [Sampling(), Sampling(), Sampling(temperature=1, seed=3), Sampling(temperature=1, top_p=0.7, seed=4)]
    admissions = [Admission(row, [0], 1, sampling) for row, sampling in enumerate(samplings)]
    tokens = draw(triton_kernels(), logits, admissions, [1] * 4)
    assert tokens[:2] == [700, 8299]
    assert tokens == draw(ReferenceKernels(torch.device("cpu"), torch.float32), logits, admissions, [1] * 4)
