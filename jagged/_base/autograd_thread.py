"""Keep a backward pass through JaggedTensors in the thread that calls it, as torch does for CPU tensors.

Torch hands CUDA nodes to a thread for each device, so that several devices can be fed at once. Our nodes run in Python,
which is several times as slow for a while after each such switch, in both threads. With one device nothing is gained.
"""

import torch

from jagged._base import dynamo_private

is_wanted = False  # a JaggedTensor has got history since the last backward pass


def _uses_one_device() -> bool:
    if not torch.cuda.is_initialized():
        return False
    return sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))) == 1


def take_request() -> bool:
    """Whether the pass that is about to start should stay. Either thread gives the same results, so a guess will do."""
    global is_wanted
    was_wanted, is_wanted = is_wanted, False
    return was_wanted and _uses_one_device()


dynamo_private.run_eagerly(take_request)
