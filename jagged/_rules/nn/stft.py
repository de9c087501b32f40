"""The short-time Fourier transform of each row, as one transform of the line that `windows.py` lays out."""

from typing import Any

import torch
import torch.nn.functional as F

from jagged._rules.nn.windows import Window, one_integer, require_long_rows
from jagged._rules.registry import FUNCTION, implements
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor import dispatch
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap


@implements("stft", route=FUNCTION)
def stft(func: Any, *args: Any, **kwargs: Any) -> JaggedTensor:
    """`[B, j]` gives `[B, frequencies, frames]`."""
    call = Call(torch.stft if func is torch.Tensor.stft else func, args, kwargs)
    x, mode = call["input"], call["pad_mode"]
    if isinstance(call["window"], JaggedTensor) or x.dim() != 2 or x._layout.axes != STANDARD_AXES:
        raise unsupported(func, "other than as signals [B, j] with a dense window")
    size = one_integer(func, "n_fft", call["n_fft"], 1)
    hop = one_integer(func, "hop_length", size // 4 if call["hop_length"] is None else call["hop_length"], 1)
    if hop > size or call["align_to_window"] is not None:
        raise unsupported(func, "with align_to_window, or a hop_length above n_fft")
    margin = size // 2 if call["center"] else 0
    least = max(size - 2 * margin, {"reflect": margin + 1, "circular": margin}.get(mode, 0), 1)
    require_long_rows(func, x, least, f"an n_fft of {size}")
    if margin and mode != "constant":
        x, margin = dispatch.call(F.pad, x, (margin, margin), mode), 0
    window = Window(size, hop, margin, margin)
    layout, total = window.result(func, x)
    line, laid = window.lay(x, unwrap(x), call["window"])
    frames = call.run(input=laid, **({"center": False} if call["center"] else {})).transpose(0, 1)
    return wrap(line.pick(frames, layout, total), layout.moved(0, 2))
