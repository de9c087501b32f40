"""A result that cannot be allocated fails at once, with its size, and before any index toward it is built.

On a CPU the cases run in a process whose address space is limited, so that a fault cannot fill the machine.
"""

import functools
import json
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import functional, serving

ROOM = 2**29  # bytes; every index toward one of these results is larger

# With the power of two nearest to the result's bytes. `x` is [2^10, 2, 2^10], and `long` has a row of 2^20.
TOO_LARGE = {
    "x.to_dense(length=2**28)": 50,
    "bounded(x, 2**28).to_dense(padding_side='left')": 50,
    "rows([2**20, *[0] * 2**20]).to_dense()": 42,
    "bounded(x, 2**30).mask()": 40,
    "x.repeat(2**19, 1, 1)": 42,
    "x.repeat(1, 2**19, 1)": 42,
    "x.tile(2**6, 2**6, 2**7)": 42,
    **{f"x.repeat_interleave(2**19, {dim})": 42 for dim in range(3)},
    "x.repeat_interleave(full((2**10,), 2**19), 0)": 42,
    "x.repeat_interleave(ids * 2**19, 1)": 42,
    "rows([0, 0]).repeat_interleave(tensor([2**39]), 0)": 43,
    "F.pad(x, (0, 0, 0, 2**20))": 42,
    "F.pad(x.mT, (0, 2**20), 'replicate')": 42,
    "F.pad(x, (0, 2**30))": 43,
    "rows([2**14], 2**10)[zeros(2**16).long()]": 42,
    "x[:, zeros(2**20).long()]": 42,
    "x[..., None].expand(-1, -1, -1, 2**20).clone()": 43,
    "F.one_hot(ids, 2**30)": 44,
    "F.adaptive_avg_pool1d(x.mT, 2**20)": 42,
    "F.conv1d(x.mT, ones(2**10, 2**10, 1), padding=2**20)": 43,
    "(h := rows([1] * 16, 2**18)).mT @ h": 42,
    "long @ long.mT": 42,
    "(h := rows([2**15], 2**10))[:, :, None] - h[:, None]": 42,
    "((h := bounded(x, 2**16)) @ h.mT).to_dense()": 44,
    "((h := bounded(x, 2**20)) @ h.mT).mask()": 50,
    "functional.unpack_sequence([x.values()], x.offsets(), 2**10, 2**28)": 50,
    "functional.pack_sequence([x.to_dense()], x.offsets(), 2**30)": 42,
    "functional.dense_to_jagged(x.to_dense(), x.offsets(), None, 2**30)": 42,
    "functional.cat([ones(1, 1).expand(2**20, 2**20)] * 2)": 43,
    "jagged.from_row_ids(ones(2), tensor([0, 2**40]))": 43,
    "serving.SegmentGEMMWrapper().forward(x, ones(1).expand(2**10, 2**10, 2**30), 2**10, False)": 43,
}

# With a size that the message must give.
UNCOUNTABLE = {
    "bounded(x, 2**50)": 2**50,
    "bounded(x, 2**63)": 2**63,
    "jagged.from_lengths(ones(3), [2**63 - 1, 2**63 - 1, 5])": 2**63 - 1,  # the sum wraps to 3
    "jagged.from_row_ids(ones(2), tensor([0, 2**63 - 1]))": 2**63 + 1,
    "x.to_dense(length=2**62)": 2**72,
    "x.to_dense(length=2**63)": 2**73,
    "x.repeat(2**62, 1, 1)": 2**73,
    "x.repeat(1, 1, 2**62)": 2**72,
    "x.repeat_interleave(2**62, 1)": 2**73,
    "x.repeat_interleave(full((2**10,), 2**62), 0)": 2**73,
    "x.repeat_interleave(ids * 2**53, 1)": 2**64,
    "F.pad(x, (0, 0, 0, 2**62))": 2**72 + 2**11,
    "(h := bounded(x, 2**32)) @ h.mT": 2**32,
    "functional.pack_sequence([x.to_dense()], x.offsets(), 2**62)": 2**62,
    "functional.unpack_sequence([x.values()], x.offsets(), 2**10, 2**62)": 2**72,
}

# A bound alone costs nothing.
SMALL = [f"bounded(ids, 2**40).{call}" for call in ("positions()", "flip(1)", "sum(1)", "to_dense(length=3)")]


def messages(device):
    """What each case raises, or None."""

    def rows(lengths, *features):
        return jagged.from_lengths(torch.ones(sum(lengths), *features, device=device), lengths)

    def bounded(x, bound):
        return jagged.JaggedTensor(x.values(), x.offsets(), bound)

    names = {
        name: functools.partial(getattr(torch, name), device=device) for name in ("ones", "zeros", "full", "tensor")
    }
    names |= {"x": rows([2] * 2**10, 2**10), "ids": rows([2] * 2**10).long(), "long": rows([2**20, 3], 2)}
    names |= {"rows": rows, "bounded": bounded, "F": F, "jagged": jagged, "functional": functional, "serving": serving}
    found = dict.fromkeys((*TOO_LARGE, *UNCOUNTABLE, *SMALL))
    for case in found:
        try:
            eval(case, dict(names))
        except (RuntimeError, ValueError) as error:
            found[case] = str(error)
    return found


def bytes_in(message):
    found = re.search(r"ried to allocate ([\d.]+) (bytes|GiB)", message or "")
    return found and float(found[1]) * (2**30 if found[2] == "GiB" else 1)


def assert_sizes_are_given(found):
    wrong = [case for case, power in TOO_LARGE.items() if bytes_in(found[case]) != pytest.approx(2**power, rel=0.07)]
    wrong += [case for case, size in UNCOUNTABLE.items() if str(size) not in (found[case] or "")]
    assert {case: found[case] for case in (*wrong, *filter(found.get, SMALL))} == {}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_on_a_cpu():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert_sizes_are_given(json.loads(run.stdout))


@pytest.mark.gpu
def test_on_a_gpu():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_sizes_are_given(messages("cuda"))
    assert torch.cuda.max_memory_allocated() - before < ROOM


if __name__ == "__main__":
    import resource

    torch.set_num_threads(1)
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + ROOM
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    print(json.dumps(messages("cpu")))
