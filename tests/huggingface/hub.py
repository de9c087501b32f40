"""Pretrained models for tests."""

import functools

import pytest


@functools.cache
def _is_available(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except hub.errors.LocalEntryNotFoundError:  # a hub that answers, but lacks the model, raises another error
        return False
    return True


def require_model(name):
    if not _is_available(name):
        pytest.skip(f"{name} is not cached, and the hub cannot be reached")
