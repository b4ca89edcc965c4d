"""Seeded steps of every kind, for a GPU that only counts. Each admits its own rows, whose pages hold nothing."""

import math
import random
from dataclasses import replace

import torch

from lorakeet.kernels.step import PAGE_TOKENS
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Encoding, Masks, Placement, Plan, Pooling, Sampling
from lorakeet.link.shared_memory import SharedMemory, SharedMemoryReader

SAMPLINGS = [
    Sampling(),
    Sampling(temperature=0.7),
    Sampling(temperature=1, top_p=0.9),
    Sampling(temperature=1, top_k=40, min_p=0.05),
    Sampling(temperature=1, top_k=1, top_p=0.5, logprobs=0),
    Sampling(logprobs=5),
    Sampling(temperature=0.7, top_p=0.9, logprobs=2, processed_logprobs=True),
    Sampling(repetition_penalty=1.1),
    Sampling(temperature=1, frequency_penalty=0.5, presence_penalty=0.5, logprobs=1),
    Sampling(logit_bias={7: 2.0, 9: -1.0}, min_tokens=100, stop_token_ids=frozenset({2})),
]
MASK = bytes([0b10110001]) * 30
MOST_GUESSES = 3


class Workload:
    def __init__(self, runner, slots):
        self._runner = runner
        self._capacity = runner.capacity
        self._architecture = runner.model.architecture
        self._slots = [0, *slots]
        self._random = random.Random(0)
        self._shared = SharedMemory()
        self._memory = SharedMemoryReader.open(self._shared.path, self._shared.run)

    def run(self, rounds):
        """Yields each step's outcome as soon as the step is launched."""
        for _ in range(rounds):
            plan = self._plan()
            late = [chunk for chunk in plan.chunks if chunk.row in plan.masked_rows and self._chance(0.2)]
            yield self._execute(plan, late_rows={chunk.row for chunk in late})
            if late:
                draws = [chunk._replace(start=chunk.start + chunk.count, count=0, scored=0) for chunk in late]
                yield self._execute(Plan(0, 0, late_draws=draws, masked_rows=[draw.row for draw in draws]))

    def _execute(self, plan, late_rows=()):
        masks = Masks({row: MASK for row in plan.masked_rows if row not in late_rows})
        return self._runner.execute(plan, self._memory, receive_masks=lambda: masks)

    def _plan(self):
        """A step draws on only a few adapters and samplings, or it would always take the most general path."""
        plan = Plan(0, 0)
        slots = self._random.sample(self._slots, self._up_to(len(self._slots)))
        samplings = self._random.sample(SAMPLINGS, self._up_to(len(SAMPLINGS)))
        kinds = self._random.choice(self._mixes())
        budget = self._capacity.max_batch_tokens
        for row in range(self._up_to(self._capacity.rows)):
            if budget <= MOST_GUESSES:
                break
            add = self._random.choice(kinds)
            chunk = Chunk(slot=self._random.choice(slots), row=row, start=0, count=1, scored=0, samples=1)
            add(plan, chunk, self._random.choice(samplings), budget)
            budget -= plan.chunks[-1].count
        plan.chunks.sort(key=lambda chunk: chunk.slot)
        return plan

    def _mixes(self):
        if not self._architecture.generates:
            return [[self._add_embedding]]
        prompts = [self._add_prompt, self._add_prompt, self._add_embedding, self._add_embedded_prompt]
        if self._architecture.vision:
            prompts += [self._add_image] * 4
        return [
            [self._add_decode],
            [self._add_decode, self._add_masked_decode],
            [self._add_decode, self._add_draft],
            [self._add_decode] * 12 + prompts,
            prompts,
        ]

    def _add_decode(self, plan, chunk, sampling, budget):
        self._add(plan, self._anywhere(chunk), sampling)

    def _add_masked_decode(self, plan, chunk, sampling, budget):
        self._add(plan, self._anywhere(chunk), sampling)
        plan.masked_rows.append(chunk.row)
        del plan.proposals[chunk.row]

    def _add_draft(self, plan, chunk, sampling, budget):
        count = 1 + self._up_to(MOST_GUESSES)
        chunk = self._anywhere(chunk._replace(count=count, samples=count))
        self._add(plan, chunk, sampling)
        plan.token_writes += [(chunk.row, chunk.start + at, self._random.choice([0, 5])) for at in range(1, count)]

    def _add_prompt(self, plan, chunk, sampling, budget):
        chunk = self._anywhere(chunk._replace(count=self._prompt_tokens(budget)))
        if self._chance(0.3):
            chunk = chunk._replace(scored=chunk.count - 1)
        if self._chance(0.3):
            chunk = chunk._replace(samples=0)
        self._add(plan, chunk, sampling)

    def _add_embedding(self, plan, chunk, sampling, budget):
        chunk = chunk._replace(count=self._prompt_tokens(budget), samples=0)
        pooling = self._random.choice([Pooling.LAST, Pooling.MEAN])
        self._add(plan, chunk, Sampling(), pooling=pooling, prompt_length=chunk.count)

    def _add_embedded_prompt(self, plan, chunk, sampling, budget):
        chunk = chunk._replace(count=self._prompt_tokens(min(budget, 64)))
        embeddings = torch.zeros(chunk.count, self._architecture.hidden_size)
        self._add(plan, chunk, sampling, embeddings=self._share(embeddings), prompt_length=chunk.count)

    def _add_image(self, plan, chunk, sampling, budget):
        tiling = self._architecture.vision.tiling
        most = min(budget, tiling.most_tokens)
        height = self._up_to(most)
        width = self._up_to(most // height)
        count = height * width
        if sum(encoding.count for encoding in plan.encodings) + count > self._capacity.image_tokens:
            self._add_decode(plan, chunk, sampling, budget)
            return
        pixels = torch.zeros(height * tiling.token_side, width * tiling.token_side, 3, dtype=torch.uint8)
        pages = range(math.ceil(count / PAGE_TOKENS))
        plan.encodings.append(Encoding(chunk.slot, self._share(pixels), count, pages))
        plan.encodings.sort(key=lambda encoding: encoding.slot)
        plan.placements.append(Placement(chunk.row, 0, count, pages, 0))
        self._add(plan, chunk._replace(count=count), sampling)

    def _add(self, plan, chunk, sampling, **fields):
        end = chunk.start + chunk.count
        admission = Admission(chunk.row, [5] * end, self._up_to(chunk.start + 1), sampling, state=chunk.row)
        plan.admissions.append(replace(admission, **fields))
        plan.page_writes.append((chunk.row, end // PAGE_TOKENS, 0))
        plan.chunks.append(chunk)
        if chunk.samples:
            plan.proposals[chunk.row] = self._up_to(MOST_GUESSES)

    def _anywhere(self, chunk):
        return chunk._replace(start=self._up_to(self._capacity.max_context - chunk.count) - 1)

    def _prompt_tokens(self, budget):
        return self._up_to(min(budget, self._capacity.max_context - 1))

    def _share(self, tensor):
        _, (handle,) = self._shared.write([tensor])
        return handle

    def _up_to(self, most):
        """From 1, with each power of two as likely as the next."""
        return min(most, int((most + 1) ** self._random.random()))

    def _chance(self, probability):
        return self._random.random() < probability
