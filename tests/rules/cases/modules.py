"""Convolution, pooling, resampling, normalisation, channel dropout, bags of embeddings and recurrent layers."""

import math

import torch

from tests.rules.cases import Case, each


def fresh(x):
    """On CUDA, torch's own padded average has a wrong gradient for channels-last strides: pytorch#188344."""
    return x.clone(memory_format=torch.contiguous_format)


def kernel(m, size=3):
    """A weight `[6, 6, size]` that depends on `m`."""
    return m[..., None] * torch.arange(1, size + 1, dtype=m.dtype, device=m.device).cos()


def batch_first(result):
    """A recurrent layer's result, with the batch axis of its states in front."""
    output, states = result
    return output, *(state.transpose(0, 1) for state in (states if isinstance(states, tuple) else [states]))


def state(c, count, width):
    """Initial states `[count, B, width]` that differ by row."""
    return torch.stack([c[:, 0, :width] * (number + 1) for number in range(count)])


def layers(expression, nets, **options):
    return [Case(expression, net=net.expression, **options) for net in each(nets)]


CONVOLUTION = [
    *layers(
        "net(xt)",
        """
        nn.Conv1d(6, 4, 3, padding=1); nn.Conv1d(6, 6, 3, padding=2, groups=6, bias=False); nn.Conv1d(6, 2, 1)
        nn.Conv1d(6, 4, 4, padding='same', dilation=2, groups=2); nn.ConvTranspose1d(6, 4, 3, padding=1)
        """,
        min_len=1,
    ),
    *layers(
        "net(xt)",
        """
        nn.Conv1d(6, 4, 3, stride=2, padding=1); nn.Conv1d(6, 4, 2, stride=3, padding='valid')
        nn.ConvTranspose1d(6, 4, 3, stride=2, padding=1, output_padding=1, groups=2)
        """,
        min_len=2,
        reads="lengths",
    ),
    *each(
        """
        aten.convolution(xt, kernel(m), v, [1], [1], [1], False, [0], 1)
        aten.conv1d.padding(xt, kernel(m), v, [1], 'same')
        torch.conv1d(input=xt, weight=kernel(m), padding=[3], dilation=(2,))
        torch.convolution(xt, kernel(m), None, [1], [2], [2], True, [0], 1)
        torch.conv_tbc(x.transpose(0, 1), kernel(m).permute(2, 1, 0), v, 1).transpose(0, 1)
        """,
        min_len=1,
    ),
]

POOLING = [
    *each(
        """
        F.avg_pool1d(fresh(xt), 3, 1, 1); nn.AvgPool1d(3, 1, 1, count_include_pad=False)(fresh(xt))
        F.max_pool1d(xt, 3, 1, 1)
        F.max_pool1d(x[..., 0], 5, 1, 2, return_indices=True); F.adaptive_avg_pool1d(x, 4); F.max_pool1d(x, 2)
        F.adaptive_max_pool1d(x, 4, return_indices=True); F.lp_pool1d(x, 2, 3)
        """,
        min_len=1,
    ),
    *each(
        """
        F.avg_pool1d(xt, 2); aten.avg_pool1d(fresh(xt), [3], [2], [1], True); torch.max_pool1d(xt, kernel_size=2)
        nn.MaxPool1d(3, 2, 1, return_indices=True, ceil_mode=True)(xt); aten.max_pool1d_with_indices.default(xt, [2])
        nn.LPPool1d(2, 2)(xt); F.lp_pool1d(xt.abs(), 1.5, 3, 2, ceil_mode=True)
        """,
        min_len=2,
        reads="lengths",
    ),
    *each(
        "nn.AdaptiveAvgPool1d(1)(xt); aten.adaptive_avg_pool1d(x[..., 0], [4])",
        empty=math.nan,
    ),
    *each("nn.AdaptiveMaxPool1d(1)(xt)", empty=-math.inf),
    *each("F.adaptive_max_pool1d(xt, 3, True); torch.adaptive_max_pool1d(xt, 2)", empty=(-math.inf, -1)),
]

# Lengths on which torch takes each row alone.
_WINDOWS = {"min_len": 2, "reads": "lengths"}
IMAGES = [
    Case("net(x[:, None])", net="nn.Conv2d(1, 2, 3, padding=1)", min_len=1),
    Case("net(xt[:, None])", net="nn.Conv2d(1, 2, (3, 2), stride=2)", **_WINDOWS),
    *each("F.max_pool2d(x[:, None], 2); F.avg_pool2d(xt, (3, 2), 1); F.lp_pool2d(x[:, None], 2, 2)", **_WINDOWS),
    *each("F.adaptive_avg_pool2d(x[:, None], (2, 3)); F.adaptive_max_pool2d(xt, (2, None))", min_len=1),
]

SIGNALS = each(
    """
    F.interpolate(xt, scale_factor=2); F.interpolate(xt, 3, mode='linear')
    torch.stft(x[..., 0], 2, 1, window=v[:2], return_complex=True)
    """,
    **_WINDOWS,
)

NORMALIZATION = [
    *layers("net(xt)", "nn.BatchNorm1d(6); nn.BatchNorm1d(6, momentum=0.5, affine=False)", joined=True, min_len=2),
    *layers("net(xt)", "nn.BatchNorm1d(6).eval(); nn.InstanceNorm1d(6, track_running_stats=True).eval()", min_len=1),
    *each(
        """
        torch.batch_norm(xt, v, m[0], None, None, True, 0.1, 1e-3, True)
        aten.native_batch_norm(xt, v, None, None, None, True, 0.1, 1e-3)[0]
        aten._native_batch_norm_legit(xt, v, None, True, 0.1, 1e-3)[0]
        aten._native_batch_norm_legit_no_training(xt, None, None, v.detach(), v.detach().exp(), 0.1, 1e-3)[0]
        F.batch_norm(x.unflatten(2, (3, 2)).permute(3, 2, 0, 1), None, None, v[:3], training=True)
        F.batch_norm(x.view(-1, 6), None, None, v, training=True).view(x.shape)
        """,
        joined=True,
        min_len=2,
    ),
    *layers("net(xt)", "nn.GroupNorm(2, 6); nn.LocalResponseNorm(3, 0.5)", min_len=1),
    Case("net(xt)", net="nn.InstanceNorm1d(6, affine=True)", min_len=2),
    *each(
        """
        torch.group_norm(x.unflatten(2, (2, 3)).transpose(1, 2), 1, v[:2], m[0, :2], 1e-2)
        torch.instance_norm(xt, v, None, None, None, True, 0.1, 1e-3, False)
        F.layer_norm(x, x.shape[1:], table[: x.size(1)], table[: x.size(1)] * 2); F.rms_norm(xt, xt.shape[2:], eps=1e-3)
        """,
        min_len=2,
    ),
]

DROPOUT = each("""
    F.dropout1d(xt, 0.0); F.dropout1d(x, 1.0); F.dropout2d(x[..., None], 0.5, False); F.dropout3d(xt[..., None], 1.0)
    torch.feature_dropout(x, 1.0, True); torch.feature_dropout_(x * 1, 1.0, True); F.feature_alpha_dropout(x, 1.0, True)
    torch.feature_alpha_dropout_(x * 1, 0.0, True); F.feature_alpha_dropout(xt, 1.0, True)
""")

BAGS = [
    *layers("net(ids)", "nn.EmbeddingBag(6, 4); nn.EmbeddingBag(6, 4, mode='sum', padding_idx=2)", empty=0),
    *each(
        """
        F.embedding_bag(ids, m, mode='max', padding_idx=-1); F.embedding_bag(ids.int(), m, include_last_offset=True)
        F.embedding_bag(ids, m, mode='sum', per_sample_weights=x[..., 0])
        F.embedding_bag(ids, m, mode='sum', per_sample_weights=d[..., 0])
        """,
        empty=0,
    ),
]

_STEPS = {"min_len": 1, "reads": "lengths"}
RECURRENT = [
    *layers(
        "batch_first(net(x))",
        "nn.LSTM(6, 3, batch_first=True); nn.RNN(6, 3, 2, nonlinearity='relu', bias=False, batch_first=True)",
        **_STEPS,
    ),
    Case("batch_first(net(x.transpose(0, 1), state(c, 2, 3)))", net="nn.RNN(6, 3, bidirectional=True)", **_STEPS),
    Case("batch_first(net(x, state(c, 1, 3)))", net="nn.GRU(6, 3, batch_first=True)", **_STEPS),
    Case(
        "nn.utils.rnn.pack_padded_sequence(x, [1] * len(x), batch_first=True).data",
        "torch.stack([row[0] for row in x])",
        **_STEPS,
    ),
]

CASES = [*CONVOLUTION, *POOLING, *IMAGES, *SIGNALS, *NORMALIZATION, *DROPOUT, *BAGS, *RECURRENT]
