"""Classify's own steps. A prompt runs as an embedding's does, and the scheduler applies the head to its last state."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lorakeet.common.errors import InvalidArgumentError, NotANumberError, quoted
from lorakeet.lora.classifier import Classifier
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.residency.interface import Lease
from lorakeet.scheduler.inputs.inputs import Input
from lorakeet.scheduler.policy.request import StepOutput
from lorakeet.scheduler.services.responses import pooled_usage, pooled_vectors


def classifier_of(lease: Lease | None, name: str) -> Classifier:
    if lease is None or lease.profile.classifier is None:
        subject = f"adapter {quoted(name)}" if lease else "the base model"
        raise InvalidArgumentError(f"{subject} has no classification head; use an adapter whose task_type is SEQ_CLS")
    return lease.profile.classifier


def check_generates(lease: Lease | None, name: str) -> None:
    if lease and lease.profile.classifier:
        raise InvalidArgumentError(
            f"adapter {quoted(name)} has a classification head, so it cannot generate; call Classify, or /classify"
        )


def without_padding(prompt: Input, classifier: Classifier) -> Input:
    """transformers reads the last token that is not the pad, or else the first. Later ones cannot change its state."""
    if prompt.embeddings:
        return prompt
    length = len(prompt.tokens)
    least = max((tile.end for tile in prompt.tiles), default=1)
    while length > least and prompt.tokens[length - 1] == classifier.pad_token_id:
        length -= 1
    return replace(prompt, tokens=prompt.tokens[:length])


def classify_response(outputs: Sequence[StepOutput], classifier: Classifier) -> pb.ClassifyResponse:
    """Builds the response from the last output of each input's request."""
    logits = classifier.logits(torch.tensor(pooled_vectors(outputs)))
    if not logits.isfinite().all():
        raise NotANumberError
    response = pb.ClassifyResponse(labels=classifier.labels, usage=pooled_usage(outputs))
    for own_logits, probabilities in zip(logits, classifier.probabilities(logits), strict=True):
        label = classifier.labels[int(own_logits.argmax())]
        response.results.add(label=label, logits=own_logits.tolist(), probabilities=probabilities.tolist())
    return response
