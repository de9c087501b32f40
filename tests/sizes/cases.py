"""Code that computes with `B, T = x.shape[:2]`, and the operands that it runs on."""

import copy
import math
import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import jagged
from tests.oracle import DEVICE, randn, random_rows

D, S, VOCAB = 4, 24, 7
# Beside ordinary ones: as many rows as features, as the bound and as heads; equal rows; one row.
LENGTHS = [[3, 5, 2], [4, 2, 1, 3], [2, 1], [4, 4, 4, 4], [3]]
WITH_EMPTY_ROWS = [[0, 5, 0, 2], [1, 0, 1], [0, 0]]

# These stay dense, read nothing, and compile to one graph.
PREFIXES = """
x + table[:T]
x + table[None, :T].to(x)
x * torch.arange(T)[:, None]
x * torch.arange(1, T + 1).view(1, T, 1)
x * torch.arange(0, 2 * T, 2).type_as(x).unsqueeze(-1)
x + F.embedding(torch.arange(T), table)
x + table[torch.arange(T)]
x + table.gather(0, torch.arange(T)[:, None].expand(T, D))
x + table.index_select(0, torch.arange(T))
x + table[2 : T + 2].cumsum(0)
x + table.narrow(0, 1, T)
x + F.layer_norm(F.linear(table[:T], m.T[:, :D].repeat(2, 1)[:D]), [D])
x * torch.outer(torch.arange(T).double(), v).cos()
x * torch.einsum("..., f -> ... f", torch.arange(T).double(), v).sin()
x * torch.cat([table[:T, :2], table[:T, 2:].flip(-1)], -1)
x * torch.stack([table[:T, :2].sin(), table[:T, :2].cos()], -1).flatten(-2)
x * (v[None, :, None] @ torch.arange(T)[None, None].double()).transpose(1, 2)
x * table[:T].softmax(-1).view(T, 2, 2).flip(1).reshape(T, D)
x * torch.polar(table[:T], table[:T]).real
torch.where(torch.arange(T)[:, None] % 2 == 0, x, 0.0)
x[:, :T] * 2
x.view(B, T, 2, -1).transpose(1, 2)[:, :, None].expand(B, 2, 3, T, 2).sum(2)
x.reshape(B * T, -1).tanh().view(B, T, D)
sdpa(heads(x), heads(y), heads(x), torch.ones(T, T).tril().bool())
sdpa(heads(x), heads(y), heads(x), torch.full((T, T), -math.inf).triu_(1)[None, None].expand(B, 1, T, T).double())
sdpa(heads(x), heads(y), heads(x), square[:T, :T].detach())
sdpa(heads(x), heads(y), heads(x), (torch.arange(T)[:, None] - torch.arange(T)).abs() < 2)
sdpa(heads(x), heads(y), heads(x), ~torch.eye(T, dtype=torch.bool) | (torch.arange(T) == 0))
torch.cat([x, c.expand(-1, T, -1)], 2)
torch.cat([x, c.repeat(1, T, 1)], 2)
x + torch.ones(B, T, 1).cumsum(1)
x + x.new_ones(x.shape)
x.mT @ table[:T]
x * F.normalize(table[:T], dim=-1)
"""

ARITHMETIC = """
torch.where(ids > 2, ids, T)
torch.where(x > 0, 1 / (T + 1), y)
x.sum(1) / T
x.sum(1, keepdim=True) / (T + 1)
x.transpose(0, 1).sum(0, keepdim=True) / (T + 1)
x.sum(1).t() / (T + 1)
F.linear(x.sum(1), m.T).tanh() * (1 / (T + 1))
(T + 1) / (x.sum(1).abs() + 1)
x * T
T - x
x.float() / (T + 0.5)
x * (T + 1) ** -0.5
x * math.ceil(T / 4) + T % 3 - (-T // 2) + abs(T - 3) + round(T / 3)
ids % (T + 1) + T
ids / (T + 1)
ids < T
ids.int() + T
x.clone().div_(T + 1)
x.sum(1).mul_(T)
x.sum((1, 2)) + T
x.sum(1) * torch.tensor(T)
x.sum(1) + torch.full((B, 1), T)
x.sum(1)[:, :2] + (torch.arange(2) + T)
x.sum(1) * (v * T)
x.sum(1) * torch.ones(T).sum()
x.transpose(1, 2).flatten(0, 1).mul(T).unflatten(0, (B, D))
x.clamp(max=T / 4)
x.masked_fill(x > 0, T)
torch.add(x, y, alpha=T)
(heads(x) @ heads(y).mT) / (T + 1)
c[:, 0] / (T + 1)
x * (B + T - B) * (B / (T + 1) / B) * (B - T - B)
x * (np.sqrt(D) * T + np.float64(2) / (T + 1))
x * 2 ** (T - 3) * ((T + 1) ** 40 / (T + 1) ** 39)
x * (1 << (2 * T).bit_length())
"""

SLICES = """
torch.tensor_split(x, [T], dim=1)
x.tensor_split([1, T // 2 + 1], -2)
x[:, : T // 2]
x[:, T // 2 :]
x[:, T // 3 : T - 1 : 2]
x[:, T - 3 :]
x[:, : torch.ceil(torch.tensor(T / 3)).long()]
torch.cat([c, x], 1)[:, -T:]
torch.cat([x, z], 1)[:, T:]
torch.cat([x, z], 1).narrow(1, T, z.size(1))
torch.cat([x, z], 1).split([T, z.size(1)], 1)[1]
F.pad(x, (0, 0, 0, -T % 4))
F.pad(x, (1, 0, T // 2, 1), value=3.0)
F.pad(x, (0, 0, 0, 6 - T))
F.pad(x, (0, 0, 0, -T % 2)).view(B, -1, 2, D).cumsum(2).flatten(1, 2)[:, :T]
(x @ z.mT)[:, : T // 2, z.size(1) // 2 :]
F.pad(x @ z.mT, (T, 0, 0, 1))
x.transpose(1, 2).flatten(0, 1)[:, : T // 2].unflatten(0, (B, D))
assigned(x, (slice(None), slice(T // 2, None)), 0.0)
assigned(x, (slice(None), slice(None, T)), table[:T].flip(0))
assigned(x.new_zeros(B, T + 1, D), (slice(None), slice(1, None)), x)
assigned(x.new_zeros(B, T, 2 * D), (..., slice(D)), x)
assigned(torch.zeros(B, 6, D, dtype=x.dtype), (slice(None), slice(T)), x)
assigned(torch.zeros(B, 6, D, dtype=x.dtype), (slice(None), slice(T, T + 1)), x.sum(1, keepdim=True))
assigned(x, (slice(None), torch.arange(T) % 2 == 0), 0.0)
assigned(x @ y.mT, (slice(None), torch.arange(T), torch.arange(T)), 0.0)
(x @ z.mT).triu_(z.size(1) - T)
assigned(torch.zeros(B, 6, D, dtype=x.dtype), (slice(None), slice(T, T + 1)), c)
"""

TABLES = """
x * torch.arange(T).flip(0)[:, None]
x * torch.arange(T - 1, -1, -1)[:, None]
x * torch.arange(T, 2 * T)[:, None]
x * (torch.arange(T) / (T + 1))[:, None]
x * torch.linspace(0, 1, T)[:, None]
x * torch.hann_window(T)[:, None]
x * table[:T].softmax(0)
x * table[:T].roll(1, 0)
x - table[:T].sum(0)
x * table[: 2 * T].view(2, T, D)[1]
x * table[: T + 1][1:]
x * table[: T + 2][-2:].sum(0)
x * F.pad(table[:T], (0, 0, 0, 1))[1:]
x * torch.cat([table[:T], table[:1]])[1:]
x * torch.cat([table[:1], table[:T]])[:-1]
x * assigned(table[: T + 1], -1, 0.0)[1:]
x * assigned(torch.ones(T + 1, 1), slice(None, -1), 5.0)[1:]
x * assigned(torch.ones(T, D), (slice(None), slice(None, None, 2)), table[:T, :2])
x * torch.ones(T, 1).mul_(T)
x * table[: T + 1][torch.arange(T) - 1]
x * table[:T].sum(0, keepdim=True).expand(T, -1)
x * torch.arange(2 * T)[: T + 3].sum()
x * torch.arange(T)[:3].sum()
x * torch.arange(T)[2:].size(0)
x * torch.arange(T).flip(0).size(0)
x * torch.arange(T).numel()
x * (torch.arange(T) < 3).all()
x * (torch.arange(T) > 2).any()
torch.ones(T, T).tril().double() @ x
torch.eye(T).flip(0).double() @ x
x @ table[:T].T
torch.einsum("btd,sd->bts", x, table[:T])
torch.einsum("btd,td->bd", x, table[:T])
x.sum(1, keepdim=True) + table[:T]
(x @ y.mT).masked_fill(torch.ones(T, T).triu(1).bool(), -1.0)
(x @ z.mT) * square[:T, : z.size(1)]
x[..., :1] * torch.arange(T)
x.index_select(1, torch.arange(T).flip(0))
x[:, torch.arange(T).flip(0)]
x[:, torch.arange(T)]
x.roll(T // 2, 1)
ids[torch.arange(B)[:, None], torch.arange(T)]
torch.cat([x, torch.ones(len(x), T, D, dtype=x.dtype)], 1)
x + (c + table[:T]).flip(1)
x * F.normalize(table[:T], dim=0)
F.linear(x, table[:T], table[:T, 0])
F.linear(x, m.T * T)
(heads(x).flatten(0, 1) * table[z.size(1) : z.size(1) + T, :2]).unflatten(0, (B, 2))
((heads(x) @ heads(y).mT).flatten(0, 1) + torch.arange(T).flip(0)).unflatten(0, (B, 2))
(heads(x).flatten(0, 1).sum(1) / (T + 1)).view(B, D)
heads(x).flatten(0, 1).sum(1, keepdim=True).expand(-1, T, -1).unflatten(0, (B, 2))
(heads(x).transpose(0, 1).flatten(0, 1).sum(1) / (T + 1)).view(2, B, 2).transpose(0, 1)
heads(x).transpose(0, 1).flatten(0, 1).div(T + 1).unflatten(0, (2, B)).transpose(0, 1)
x * torch.numel(torch.arange(T).flip(0)) * torch.numel(table[:T])
x * (torch.numel(x) == x.numel()) * (torch.numel(x.view(-1, D)) == x.numel())
"""

SHAPES = """
torch.zeros(B, T, 2)
torch.ones(T, B)
torch.full((B, 2, T + 1), 3.0)
torch.ones(B, T // 2)
torch.ones(B, T, z.size(1)).tril()
torch.ones(B * 2, T, 3).view(B, 2, T, 3)
x.new_ones(size=x.shape).cumsum(1)
torch.arange(T).expand(B, -1)
torch.arange(T)[None].repeat(B, 1)
torch.arange(T).flip(0).expand(B, T)
table[:T].softmax(0).expand(B, -1, -1)
v.expand(B, T, D).cumsum(1)
c.expand(-1, T, -1).sum(1)
x.sum(1)[:, None].repeat(1, T, 2)
torch.ones(T, T).tril().expand(B, T, T).sum(-1)
(ids > 2)[:, None].expand(-1, T, -1).tril()
x[:, :, None].expand(B, T, z.size(1), D).sum(2)
F.pad(x @ y.mT, (1, 0)).view(B, T + 1, T)[:, 1:]
F.pad(heads(x) @ heads(z).mT, (1, 0)).view(B, 2, z.size(1) + 1, T)
(x @ z.mT).view(B, z.size(1), T)
(x @ z.mT).view_as(z @ x.mT)
(x @ z.mT).flatten(1).view(B, T, z.size(1))
x.new_zeros(B * T, D).add_(x.view(-1, D)).view(B, T, D)
torch.ones(x.view(-1, D).shape).view(B, T, D).cumsum(1)
torch.ones(x.numel()).view(B, T, D).cumsum(1)
(c + table[:T]).view(B, T, 2, 2).sum(1)
(c + table[:T]).view(B, T, 2, 2).transpose(1, 2).reshape(B * 2, T, 2).sum(1).view(B, D)
c[:, 0].repeat(1, T).view(B, T, D)
x.sum(1) + (x.sum(1).view(-1) / (T + 1)).view(B, -1)
"""

# A dense row of length 0 cannot take these.
NOT_FOR_EMPTY_ROWS = """
x[:, T - 1]
x[:, T // 2]
x[torch.arange(B), T - 1]
x[torch.arange(len(x)), T // 2]
x.sum(1)[:, None].repeat(1, 2, 1).view(-1, D).tanh().view(-1, 2, D) + T
x.select(1, T - 1)
assigned(x, (slice(None), T // 2), 0.0)
x * T**-0.5
x + table[-T:]
x * table[T - 1]
x * torch.arange(T).max()
x * torch.arange(T)[-1]
torch.masked.mean(x, 1)
F.max_pool1d(x.mT, T)[..., 0]
F.pad(heads(x) @ heads(z).mT, (1, 0)).view(B, 2, -1, T)
F.layer_norm(x, x.shape[1:], table[:T], table[:T] * 2)
F.cross_entropy(x[..., 0], (c[:, 0, 0] * 0 + 3).long().clamp(0, T), ignore_index=T, reduction="none")
torch.arange(T)[None, None].repeat(2, 1, 1).repeat(B, 1, 1).view(B, 2, T)
F.conv1d(x.mT, m[:, None], padding=2, groups=D)[..., :T].mT * x
torch.cat([x, y], 1).split(T, 1)[1]
x.topk((T + 1) // 2, 1).values
x.view(-1, D).sum(1).view(-1, T)
(x @ table.T)[..., :T]
x.sum(1)[:, :, None].repeat(1, 1, 2).flatten(1)[:, :T]
sdpa(heads(x[:, -2:]), heads(x), heads(y), torch.ones(T, T).tril().bool()[-2:])
sdpa(heads(c), heads(x), heads(y), (torch.arange(T) <= torch.arange(1)[:, None] + T // 2))
sdpa(x, table[None, :T], table[None, :T])
mha(x, y, y, attn_mask=nn.Transformer.generate_square_subsequent_mask(T).double())[0]
encoder(x, nn.Transformer.generate_square_subsequent_mask(T).double())
F.layer_norm(x, [D], eps=1 / T)
torch.tensordot(x, table[:T], ([1], [0]))
x[:, [0, T // 2]]
(c + table[:T]).view(B, T, 2, -1)
c.repeat(1, 9, 1).cumsum(1)[:B, T - 1] + x.sum(1)
x[:, :1].expand(-1, T, -1)
x[:, -1:].repeat(1, T, 2)
x[:, T - 1 :].expand(B, z.size(1), D)
(x[:, -1:] @ y.mT).expand(B, T, T)
(x @ z.mT).flatten(1).view(B, T, -1)
(x @ z.mT).flatten(1).sin().reshape_as(x @ z.mT)
x + (x[:, :1] + table[:T]).sum(1, keepdim=True)
x[:, :1, :, None].repeat(1, 1, 1, 2).view(B, -1, 2)[:, :T]
F.pad(x, (0, 0, 0, -T % 2)).reshape(B, n := (T + -T % 2) // 2, (T + -T % 2) // n, D).sum(2)
x[None].reshape(1, -1, D).sin().view(1, B, T, D)[0]
"""

_MODULES = {
    "mha": nn.MultiheadAttention(D, 2, batch_first=True),
    "encoder": nn.TransformerEncoder(
        nn.TransformerEncoderLayer(D, 2, 8, 0.0, batch_first=True), 1, enable_nested_tensor=False
    ),
}


def lines(*groups):
    return [line for group in groups for line in group.strip().splitlines()]


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def function_of(expression):
    names = {"torch": torch, "F": F, "nn": nn, "math": math, "D": D, "heads": heads, "assigned": assigned}
    names |= {"sdpa": F.scaled_dot_product_attention, "np": np, "__name__": __name__}
    names |= {key: copy.deepcopy(net).to(DEVICE, torch.float64) for key, net in _MODULES.items() if key in expression}
    expression = re.sub(
        r"\b(torch\.(arange|ones|zeros|full|eye|linspace|hann_window|tensor))\(", r"on_device(\1, ", expression
    )
    expression = expression.replace("subsequent_mask(T)", f"subsequent_mask(T, {DEVICE!r})")
    names["on_device"] = lambda factory, *args, **kwargs: factory(*args, **kwargs, device=DEVICE)
    exec(f"def run(x, y, z, ids, c, v, m, table, square):\n    B, T = x.shape[:2]\n    return {expression}", names)
    return names["run"]


def operands(lengths):
    """`y` has the lengths of `x` on offsets of its own, and `c` an entry for each row."""
    others = [(length * 2 + row) % 4 + 1 for row, length in enumerate(lengths)]
    ids = jagged.from_lengths(torch.randint(VOCAB, (sum(lengths),), device=DEVICE), lengths)
    shared = [nn.Parameter(randn(*shape)) for shape in [(D,), (D, 3), (S, D), (S, S)]]
    return (
        random_rows(lengths, D),
        random_rows(lengths, D),
        random_rows(others, D),
        ids,
        randn(len(lengths), 1, D),
        *shared,
    )
