"""Build the kernels that a call would launch on a card that is not here, and note some facts about their code."""

import re

from triton.backends.compiler import GPUTarget

import jagged
from jagged_kernels import launchers
from jagged_kernels.runtime import devices, launch

MAX_THREADS = 1024  # in one program, on every card


def _card(backend, arch, warp_size, shared_kib):
    return devices.Device(GPUTarget(backend, arch, warp_size), shared_kib << 10, processors=2)


CARDS = {
    card.name: card
    for card in (
        _card("cuda", 75, 32, 64),
        _card("cuda", 80, 32, 163),
        _card("cuda", 89, 32, 99),
        _card("cuda", 90, 32, 227),
        _card("cuda", 100, 32, 227),
        _card("cuda", 120, 32, 99),
        _card("hip", "gfx90a", 64, 64),
        _card("hip", "gfx942", 64, 64),
        _card("hip", "gfx1100", 32, 64),
    )
}


def has_idle_loop(ptx):
    """Whether a loop has global accesses, and each is under a predicate that is always false."""
    cleared = set(re.findall(r"mov\.pred\s+(%p\d+), 0;", ptx))
    never = {name for name in cleared if len(re.findall(rf"^\s*[\w.]+\s+{name},", ptx, re.MULTILINE)) == 1}
    loops = re.findall(r"^(?=(\$L__BB\w+):(.*)\sbra\S*\s+\1;)", ptx, re.MULTILINE | re.DOTALL) if never else []
    guards = [set(re.findall(r"(?:@(%p\d+) )?(?:ld|st)\.global", body)) for _, body in loops]
    return any(found and found <= never for found in guards)


def _facts(compiled):
    ptx = compiled.asm.get("ptx", "")
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "threads": compiled.metadata.num_warps * compiled.metadata.warp_size,
        "fuses": compiled.metadata.enable_fp_fusion,
        "precisions": sorted(set(re.findall(r"inputPrecision = (\w+)", compiled.asm.get("ttir", "")))),
        "stores": sorted(set(re.findall(r"st\.global\.(\S+)", ptx))),
        "asynchronous": "wgmma" in ptx and "cp.async" in ptx,
        "idle": has_idle_loop(ptx),
    }


def build(card, sample):
    """The facts of each kernel that `sample` launches; and why it goes on with PyTorch, if one is too large.

    It patches the library for good, and plans are cached, so a process can build for only one card.
    """
    built = {}

    def compile_instead(self, programs, pointers, numbers, constants, warps, extent):
        signature = self.signature(pointers, numbers, launch.is_wide(extent))
        compiled = self.load(launch.Variant(signature, 16, constants, warps), -1)
        built[compiled.hash] = compiled

    devices.stand_in, launch.Kernel.launch, launch._loaded = card, compile_instead, lambda compiled: compiled
    launchers.INTERPRETED = True  # lets the launchers take CPU tensors
    too_large = None
    try:
        with jagged.backend("triton"):
            sample()
    except launch.TooLarge as error:
        too_large = str(error)
    return [_facts(compiled) for compiled in built.values()], too_large
