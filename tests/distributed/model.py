"""A small language model that takes dense or jagged ids. Its parts return each kind of tensor that wrappers meet."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS, LONGEST = 11, 16, 2, 8


class Attention(nn.Module):
    """Returns a transposed view, and the scores, with two ragged axes, after it has used them."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(WIDTH, eps=1e-5), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        B, T, _ = x.shape
        q, k, v = (
            part.view(B, T, HEADS, WIDTH // HEADS).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2)
        )
        scores = q @ k.mT / WIDTH
        return (F.scaled_dot_product_attention(q, k, v, is_causal=True) + scores.softmax(-1) @ v).transpose(
            1, 2
        ), scores


class Head(nn.Module):
    """Returns flattened logits, and the hidden states after it has used them: their shortcut is taken."""

    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        hidden = self.norm(x)
        return self.out(hidden).view(-1, VOCABULARY), hidden


class Spare(nn.Module):
    """For outputs that the loss leaves out: a jagged, a flattened and a dense one."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.linear(x)
        x = F.scaled_dot_product_attention(x, x, x)
        return x, x.reshape(-1, WIDTH), x.softmax(1).sum(1)


class Model(nn.Module):
    def __init__(self, reentrant=None, spare=False):
        """With `reentrant` true or false, each transformer layer is a checkpoint of that kind."""
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(LONGEST, WIDTH))
        layers = (nn.TransformerEncoderLayer(WIDTH, HEADS, 8, 0.0, "gelu", batch_first=True) for _ in range(2))
        self.layers = nn.ModuleList(layers)
        self.attention, self.head = Attention(), Head()
        self.spare, self.reentrant = Spare() if spare else None, reentrant

    def parts(self):
        return [self.embed, *self.layers, self.attention, self.head]

    def forward(self, ids):
        x = self.embed(ids)
        x += self.positions[: ids.size(1)]  # an edit after a wrapper has hooked the tensor
        for layer in self.layers:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        mixed, scores = self.attention(x=x)
        logits, hidden = self.head(x + mixed.flatten(2))
        return {"logits": logits, "hidden": hidden, "scores": scores, "spare": self.spare and self.spare(x)}


def summed_loss(output, targets):
    loss = F.cross_entropy(output["logits"], targets.reshape(-1), reduction="sum")
    return loss + 0.1 * (output["hidden"].cos().sum() + output["scores"].square().sum())
