import pytest

from jagged._tensor import watch


@pytest.fixture(autouse=True)
def _no_size_is_alive(monkeypatch):
    """Another test's traceback may still hold one, and tensors that are made meanwhile count as having no batch."""
    monkeypatch.setattr(watch, "leases", [])
    watch._leave()
