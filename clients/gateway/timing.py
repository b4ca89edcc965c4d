"""A reply's `timing`, which OpenAI's API does not have."""

from collections.abc import Iterable

from lorakeet.protos import inference_pb2 as pb


def slowest_timing(timings: Iterable[pb.Timing]) -> dict[str, float]:
    """Of several choices, a reply shows the one that it waited for."""
    return max(map(_as_json, timings), key=lambda stages: sum(stages.values()))


def _as_json(timing: pb.Timing) -> dict[str, float]:
    return {field.name: round(getattr(timing, field.name), 6) for field in timing.DESCRIPTOR.fields}
