"""The quantized race, on a tiny file and without its peer, and the probes behind its ceilings."""

import numpy as np
import pytest
import torch

from lorakeet.kernels.cpu.memory import CACHE_LINE_BYTES, Slabs
from lorakeet.loading.spec import ModelSpec
from scripts.bench import probes, race
from scripts.bench.ceilings import Costs, Machine
from scripts.bench.tenants import write_adapters
from scripts.load.jobs import Job
from tests.support import exports, gguf_files, tiny


def test_a_heat_gives_every_figure(tmp_path, capsys):
    base = tiny.save_model(tmp_path / "base", **gguf_files.BLOCKS)
    spec = ModelSpec.from_pretrained(base)
    file = base / "Q8_0.gguf"
    exports.to_gguf(base, file, lambda _name: "Q8_0")
    adapters = write_adapters(spec, tmp_path / "adapters", race.ADAPTERS)
    workloads = race.WORKLOADS | {"long": race.Workload("single", prompt_tokens=600, output_tokens=32)}

    heat = race.run_heat(file, spec, adapters, workloads, rounds=1, with_peer=False)
    race.print_rates([heat], spec, workloads, Machine(flops=1e11, integer_operations=1e12, bytes_per_second=1e10))
    race.print_footprints([heat])

    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| Q8_0")]
    rates = {row[1]: float(row[2]) for row in rows[:-1]}
    assert list(rates) == ["single", "single, decoding", "prompt", "base", "distinct", "long, prompt", "long, decoding"]
    assert min(rates.values()) > 0

    whole_pages = 3 + 32 + 8 * 3 + 8 * 3 + 39
    kv_bytes = whole_pages * 16 * (2 * 2 * 2 * 24 * 2)  # keys and values, in 2 layers of 2 heads of 24
    adapter_bytes = race.ADAPTERS * 2 * Costs.of(spec).adapter
    assert heat.footprint.caches == kv_bytes + adapter_bytes
    assert heat.footprint.resident > 0


@pytest.mark.parametrize(
    ("workload", "tokens_a_second", "bound"),
    [("single", 20, "memory"), ("distinct", 160, "memory"), ("prompt", 2000, "arithmetic")],
)
def test_a_ceiling_is_the_lower_of_two(workload, tokens_a_second, bound):
    sizes = race.WORKLOADS[workload]
    rows = race.ADAPTERS if workload == "distinct" else 1
    jobs = [Job([0] * sizes.prompt_tokens, sizes.output_tokens)] * rows
    costs = Costs(layers=10**9, head=0, adapter=0, kv=0, attention=0)
    machine = Machine(flops=1, integer_operations=4e12, bytes_per_second=2e10)
    figure = race.figures_of(workload, jobs, costs)[0]
    assert race.ceiling(figure, 10**9, machine) == (pytest.approx(tokens_a_second), bound)


@pytest.mark.parametrize("streams", probes.STREAMS)
@pytest.mark.parametrize("ahead", probes.PREFETCH_BYTES)
def test_the_probe_reads_every_word_once(streams, ahead):
    buffer = Slabs().take((1 << 16,), torch.uint8)
    words = buffer.numpy().view(np.int64)
    words[:] = np.random.default_rng(0).integers(1 << 40, size=len(words))
    lines = words.nbytes // CACHE_LINE_BYTES // streams
    assert (
        probes.library().read_streams(probes.ffi.cast("char*", buffer.data_ptr()), streams, lines, ahead) == words.sum()
    )
