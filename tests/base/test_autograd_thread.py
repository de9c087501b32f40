"""Which thread runs a backward pass."""

import threading

import pytest
import torch

from jagged._base import torch_private
from tests.oracle import randn, random_rows


def in_hook(x, probe):
    found = []
    result = (x * 2).sum()
    result.register_hook(lambda _: found.append(probe()))
    result.backward()
    return found[0]


@pytest.mark.parametrize("one_device", [True, False])
def test_only_a_pass_through_rows_on_one_device_is_kept(one_device, monkeypatch):
    monkeypatch.setattr(torch_private, "gpus_in_use", lambda: 1 if one_device else 2)
    is_threaded = torch.autograd.is_multithreading_enabled
    assert in_hook(random_rows([2, 3], requires_grad=True), is_threaded) is not one_device
    assert in_hook(randn(5, requires_grad=True), is_threaded) and is_threaded()


@pytest.mark.parametrize("warms_up_on_rows", [True, False])
def test_a_capture_takes_the_thread_of_its_warm_up(warms_up_on_rows, monkeypatch):
    monkeypatch.setattr(torch_private, "gpus_in_use", lambda: 1)
    inputs = [random_rows([2, 3], requires_grad=True), randn(5, requires_grad=True)]
    first, second = inputs if warms_up_on_rows else inputs[::-1]
    in_hook(randn(5, requires_grad=True), int)
    assert in_hook(first, torch.autograd.is_multithreading_enabled) is not warms_up_on_rows
    monkeypatch.setattr(torch_private, "is_stream_capturing", lambda: True)
    assert in_hook(second, torch.autograd.is_multithreading_enabled) is not warms_up_on_rows


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() != 1, reason="other tests may have used a second device")
def test_on_a_gpu():
    assert in_hook(random_rows([2, 3], requires_grad=True), threading.get_ident) == threading.get_ident()
    assert in_hook(randn(5, requires_grad=True), threading.get_ident) != threading.get_ident()
