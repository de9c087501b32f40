import pytest
import torch


@pytest.fixture(autouse=True)
def _no_hook_is_left():
    """An export that fails leaves one on every module's buffers, in torch 2.11, and Dynamo cannot trace it."""
    yield
    torch.nn.modules.module._global_buffer_registration_hooks.clear()
