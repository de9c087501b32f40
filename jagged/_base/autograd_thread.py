"""Keep a backward pass through JaggedTensors in the thread that calls it, as torch does for CPU tensors.

Torch hands CUDA nodes to a thread for each device, so that several devices can be fed at once. Our nodes run in Python,
which is several times as slow for a while after each such switch, in both threads. With one device nothing is gained.
"""

from jagged._base import dynamo_private, torch_private

is_wanted = False  # a JaggedTensor has got history since the last backward pass
_stayed = False  # the last pass did


def stays(is_replayed: bool) -> bool:
    """Whether the pass that is about to start should. Either thread gives the same results, so a guess will do.

    But a capture must take the thread of its warm-up: another may lack a cuBLAS handle, and cannot make one then.
    """
    global is_wanted, _stayed
    wanted, is_wanted = is_replayed or (is_wanted and torch_private.gpus_in_use() == 1), False
    if wanted != _stayed and not torch_private.is_stream_capturing():
        _stayed = wanted
    return _stayed


dynamo_private.run_eagerly(stays)
