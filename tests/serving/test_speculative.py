"""Verifying a chain of draft tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged.serving import chain_speculative_sampling
from tests.oracle import DEVICE, kernels_under, tensor
from tests.serving import sampling_oracle as oracle

DRAFT = [[0.5, 0.25, 0.25], [0.25, 0.5, 0.25]]
TARGET = [[0.25, 0.25, 0.5], [0.5, 0.125, 0.375], [0.25, 0.25, 0.5]]


def test_examples(backend):
    uniforms = tensor([[0.25, 0.125, 0.375], [0.25, 0.5, 0.75], [0.5, 0.5, 0.5]])
    found = chain_speculative_sampling(tensor([DRAFT] * 3), tensor([[0, 1]] * 3), uniforms, tensor([TARGET] * 3))
    assert (found.tolist(), found.dtype) == ([[0, 1, 1], [0, 2, -1], [2, -1, -1]], torch.int32)


def test_ids_out_of_range_are_rejected_and_equal_distributions_fall_back_to_the_target(backend):
    ids, target = tensor([[-1, 0], [0, 3], [2**32, 0]]), tensor([TARGET] * 3)
    found = chain_speculative_sampling(target[:, :2], ids, torch.full((3, 3), 0.25, device=DEVICE), target)
    assert found.tolist() == [[1, -1, -1], [0, 0, -1], [1, -1, -1]]


def test_a_target_of_zero_always_rejects(backend):
    chain = tensor([[[-1.0, 0.5]]]), tensor([[0]]), tensor([[0.5, 0.0]]), tensor([[[0.0, 1.0]] * 2])
    assert chain_speculative_sampling(*chain).tolist() == [[1, -1]]


def test_a_chain_longer_than_a_tile(backend):
    target, ids = torch.full((2, 71, 2), 0.5, device=DEVICE), torch.ones(2, 70, dtype=torch.int32, device=DEVICE)
    ids[0, 66] = -1
    found = chain_speculative_sampling(target[:, 1:], ids, torch.zeros_like(target[..., 0]), target)
    assert found.tolist() == [[1] * 66 + [0] + [-1] * 4, [1] * 70 + [0]]


def as_tensor(chains, count, sizes, form):
    rows = [torch.tensor(chain).view(count, size) for chain, size in zip(chains, sizes, strict=True)]
    if form == "jagged":
        return jagged.from_rows([row.t() for row in rows], dtype=torch.float32, device=DEVICE).mT
    x = torch.stack(rows).to(DEVICE, torch.float32)
    return x.transpose(0, 1).contiguous().transpose(0, 1) if form == "strided" else x


@given(oracle.lengths(), st.sampled_from([2, 3, 1, 0]), oracle.tunings, st.data())
def test_chains(backend, lengths, links, tuning, data):
    sizes, form = lengths
    draft, target = (
        [[data.draw(oracle.probabilities(size)) for _ in range(count)] for size in sizes]
        for count in (links, links + 1)
    )
    ids = [[data.draw(st.integers(0, size) | st.integers(-1, size)) for _ in range(links)] for size in sizes]
    uniforms = [[data.draw(oracle.sixteenths) for _ in range(links + 1)] for _ in sizes]
    with kernels_under(tuning):
        found = chain_speculative_sampling(
            as_tensor(draft, links, sizes, form),
            tensor(ids, dtype=data.draw(st.sampled_from([torch.int32, torch.int64]))),
            tensor(uniforms),
            as_tensor(target, links + 1, sizes, form),
        )
    assert found.tolist() == list(map(oracle.verify, draft, ids, uniforms, target))


@pytest.mark.parametrize(
    "call, message",
    [
        ("d[0], i, u, t", r"draft_probs must be \[B, tokens, V\]"),
        ("d, i, u, d", r"target_probs must be \[1, 3, 3\], one token longer"),
        ("d, i, u, t[..., :2]", r"target_probs must be \[1, 3, 3\]"),
        ("d, i[:, :1], u, t", r"draft_token_ids must be \[1, 2\]"),
        ("d, i.float(), u, t", "dtype of draft_token_ids"),
        ("d, i, u.t(), t", r"uniform_samples must be \[B, 3\]"),
        ("d, i, u, x", "only V may be ragged"),
        ("d, i, u, x.mT", "both be jagged, or both plain"),
    ],
)
def test_errors(call, message):
    names = {"d": tensor([DRAFT]), "i": tensor([[0, 1]]), "u": tensor([[0.0] * 3]), "t": tensor([TARGET])}
    with pytest.raises(ValueError, match=message):
        chain_speculative_sampling(*eval(call, names | {"x": oracle.as_tensor([TARGET], "jagged")}))
