"""Modules that take values and offsets, and what each gives on one row alone, as dense tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jagged import JaggedTensor
from tests.oracle import DEVICE

WORDS, WIDTH, BOUND = 50, 8, 40


def offsets_of(lengths):
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0)


def ids_of(lengths):
    return torch.randint(WORDS, (sum(lengths),), device=DEVICE), offsets_of(lengths)


def exported(module, inputs, **options):
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    return torch.export.export(module, tuple(inputs), dynamic_shapes=shapes, **options)


def in_onnx_runtime(*program, **options):
    onnxruntime, _ = map(pytest.importorskip, ["onnxruntime", "onnxscript"])

    model = torch.onnx.export(*program, verbose=False, **options).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(*inputs):
        arrays = {given.name: x.cpu().numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.tensor(result, device=DEVICE) for result in session.run(None, arrays)]

    return run


class OfRows(nn.Module):
    """`dense` is code for dense batches."""

    def forward(self, ids, offsets):
        return self.dense(JaggedTensor(ids, offsets, max_len=BOUND))

    def each_row(self, ids, offsets):
        return torch.cat([self.dense(row[None]) for row in ids.split(offsets.diff().tolist())])


class Classifier(OfRows):
    def __init__(self):
        super().__init__()
        self.embed, self.convolve = nn.Embedding(WORDS, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.layer, self.head = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True), nn.Linear(2 * WIDTH, 3)

    def dense(self, ids):
        x = self.layer(F.gelu(self.convolve(self.embed(ids).transpose(1, 2))).transpose(1, 2))
        return self.head(torch.cat([x.mean(1), x.amax(1)], -1))


class Decoder(OfRows):
    """A strided convolution, attention that is written out, and a product on flattened values."""

    def __init__(self):
        super().__init__()
        self.embed, self.convolve = nn.Embedding(WORDS, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, 2, 1)
        self.places, self.project = nn.Embedding(BOUND, WIDTH), nn.Linear(WIDTH, WIDTH)

    def dense(self, ids):
        x = self.convolve(self.embed(ids).mT).mT
        rows, length, _ = x.shape
        places = torch.arange(length, device=x.device)
        q = (x + self.places(places)[None]).view(rows, length, 2, -1).transpose(1, 2)
        weights = (q @ q.mT).masked_fill(places[:, None] < places, -torch.inf).softmax(-1)
        x = self.project((weights @ q).transpose(1, 2).reshape(-1, WIDTH))
        return x.view(rows, length, WIDTH)[:, -1]


class TwoLevels(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.score = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 1)
        self.outer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)

    def pool(self, ids):
        B, J, K = ids.shape
        x = self.embed(ids.view(B * J, K)).view(B, J, K, WIDTH)
        return (x * self.score(x).softmax(2)).view(B * J, K, WIDTH).sum(1).view(B, J, WIDTH)

    def forward(self, ids, inner, outer):
        return self.outer(self.pool(JaggedTensor(JaggedTensor(ids, inner, BOUND), outer, BOUND))).sum(1)

    def each_row(self, ids, inner, outer):
        pooled = torch.cat([self.pool(row[None, None]) for row in ids.split(inner.diff().tolist())], 1)
        return torch.cat([self.outer(row).sum(1) for row in pooled.split(outer.diff().tolist(), 1)])


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values, offsets):
        return self.function(JaggedTensor(values, offsets, max_len=BOUND))
