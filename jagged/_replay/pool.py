"""The memory that all graphs of one function share, and capturing into it."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import replay_private

Form = tuple[Sequence[int], torch.dtype]


class Captured(NamedTuple):
    replay: Callable[[], None]
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


@contextlib.contextmanager
def refusing_to_wait(device: torch.device) -> Iterator[None]:
    """An operator that waits for the device raises here, where that does no harm. In a capture it would."""
    if device.type != "cuda":
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def collecting_no_garbage() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Pool:
    """Any replay may overwrite another graph's tensors. `occupant` gives a forward pass that still needs its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.occupant: Callable[[], Any] = lambda: None
        self._slabs: list[int] = []  # bytes
        self._is_growing = False
        self._id, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    def vacate(self) -> None:
        if (occupant := self.occupant()) is not None:
            occupant.move_out()
            self.occupant = lambda: None

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def warm_up(self, run: Callable[[], Any]) -> None:
        """Load kernels and make workspaces, which a capture cannot, and see how much memory that takes.

        The pool grows in large slabs. Blocks that were cut to the tensors of one bucket would not serve a larger one.
        """
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self.device)
        with self._on_own_stream():
            run()
        if (missing := torch.cuda.memory_reserved(self.device) - before - sum(self._slabs)) > 0:
            self._slabs.append(max(missing, sum(self._slabs) // 4))
            self._is_growing = True
        torch.cuda.empty_cache()  # a capture cannot take memory back from the allocator's cache

    def capture(self, run: Callable[[list[torch.Tensor]], list[torch.Tensor]], forms: Sequence[Form]) -> Captured:
        """`run` takes new tensors of these forms."""
        graph = torch.cuda.CUDAGraph()
        # Freeing another graph during a capture spoils it.
        with collecting_no_garbage(), self._on_own_stream(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_begin(self._id, capture_error_mode="thread_local")  # a DataLoader's thread may pin memory
            try:
                if self._is_growing:
                    self._is_growing = False
                    [torch.empty(size, dtype=torch.uint8, device=self.device) for size in self._slabs]  # and free them
                inputs = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in forms]
                outputs = run(inputs)
            finally:
                graph.capture_end()
        return Captured(graph.replay, inputs, outputs)

    def released(self, captured: Captured) -> Captured:
        """The same, but later captures may use its memory."""
        inputs, outputs = ([*map(replay_private.borrowed, own)] for own in captured[1:])
        return Captured(captured.replay, inputs, outputs)
