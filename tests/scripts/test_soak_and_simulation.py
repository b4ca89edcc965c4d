import asyncio

from click.testing import CliRunner

from scripts import soak
from scripts.bench import simulation


def test_a_short_soak(tied):
    done = CliRunner().invoke(
        soak.main, ["--model", str(tied), "--minutes", "0.15", "--kill-every", "6"], catch_exceptions=False
    )
    assert "'kills': 1" in done.output
    assert "0 pages, pins or requests still held" in done.output


def test_routing_loads_at_most_half_as_many_adapters_as_round_robin():
    routed = asyncio.run(simulation.simulate(32, 12_000, 16, 1.0))
    with simulation.round_robin():
        blind = asyncio.run(simulation.simulate(32, 12_000, 16, 1.0))
    assert routed.loads <= blind.loads / 2
