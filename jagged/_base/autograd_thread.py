"""Keep a backward pass through JaggedTensors in the thread that calls it, as torch does for CPU tensors.

Torch hands CUDA nodes to a thread for each device, so that several devices can be fed at once. Our nodes run in Python,
which is several times as slow for a while after each such switch, in both threads. With one device nothing is gained.
"""

from jagged._base import dynamo_private, torch_private

is_wanted = False  # a JaggedTensor has got history since the last backward pass


def take_request() -> bool:
    """Whether the pass that is about to start should stay. Either thread gives the same results, so a guess will do."""
    global is_wanted
    was_wanted, is_wanted = is_wanted, False
    return was_wanted and torch_private.gpus_in_use() == 1


dynamo_private.run_eagerly(take_request)
