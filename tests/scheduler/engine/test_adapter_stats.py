from types import SimpleNamespace

from lorakeet.scheduler.engine import adapter_stats
from lorakeet.scheduler.engine.adapter_stats import IDLE_SECONDS, MAX_LABELS, OTHER, AdapterStats, Answerer, Label


def test_labels_are_bounded_and_only_idle_ones_make_room(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(adapter_stats, "time", clock)
    stats = AdapterStats()

    def count(version):
        stats.counts_for([Answerer("policy", version)]).requests += 1

    for version in range(2 * MAX_LABELS):
        count(version)
    assert len(stats.snapshot()) == MAX_LABELS + 1
    assert stats.snapshot()[OTHER].requests == MAX_LABELS

    clock.now += IDLE_SECONDS
    count(0)
    count(9999)
    kept = stats.snapshot()
    assert len(kept) == MAX_LABELS + 1
    assert [Label("policy", str(version)) in kept for version in (0, 1, 9999)] == [True, False, True]
