"""The benchmark's random models have the published sizes, and its adapters cover every linear module of a layer."""

import math

import pytest

from lorakeet.loading.config import describe
from lorakeet.models.architecture import by_name
from lorakeet.models.modules import Kind
from scripts.bench.shapes import SHAPES


@pytest.mark.parametrize(("name", "millions"), [("Qwen3-0.6B", 596), ("Qwen3.5-0.8B", 752), ("Gemma-3-1B", 1000)])
def test_a_shape(tmp_path, name, millions):
    shape = SHAPES[name]
    architecture = describe(shape.config, tmp_path).architecture
    weights = [module.weight_shape for module in architecture.modules.values() if module is not architecture.head]
    assert round(sum(map(math.prod, weights)) / 1e6) == millions

    linear = [module for module in by_name(architecture.stack.units()).values() if module.kind is Kind.LINEAR]
    assert {module.name.rpartition(".")[2] for module in linear} == set(shape.targets)
