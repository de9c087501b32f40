"""A stream of new batch shapes stops compiling, and stops filling the host's caches. No kernel runs here."""

import sys

import pytest

import jagged
from benchmarks import startup


@pytest.fixture
def variants(monkeypatch):
    """All that a compilation depends on, for each launch that would have been made."""
    pytest.importorskip("triton")
    from jagged_kernels import launchers
    from jagged_kernels.runtime import launch

    found = set()

    def record(self, programs, pointers, numbers, constants, warps, extent):
        found.add((self, self.signature(pointers, numbers, launch.is_wide(extent)), constants, warps))

    monkeypatch.setattr(launch.Kernel, "launch", record)
    monkeypatch.setattr(launchers, "INTERPRETED", True)  # lets the launchers take CPU tensors
    with jagged.backend("triton"):
        yield found


def unbounded_entries():
    modules = [module for name, module in sys.modules.items() if name.startswith("jagged_kernels.")]
    caches = {item for module in modules for item in vars(module).values() if type(item).__name__.startswith("_lru")}
    assert any(cache.cache_info().maxsize for cache in caches)
    return sum(cache.cache_info().currsize for cache in caches if cache.cache_info().maxsize is None)


def test_a_stream_of_shapes_stops_making_variants_and_cached_plans(variants):
    shapes = list(startup.stream(100))
    assert len({(len(lengths), sum(lengths), max(lengths)) for lengths in shapes}) == 100
    startup.train(shapes[:50], "cpu")
    known, entries = set(variants), unbounded_entries()
    startup.train(shapes[50:], "cpu")
    assert variants == known and len(known) < 100
    assert unbounded_entries() == entries
