"""A line of the table of cases as a module that takes and returns plain tensors."""

import torch

from jagged import JaggedTensor
from tests.oracle import DEVICE
from tests.rules.cases._check import results_of
from tests.rules.cases._operands import Operands

BOUND = 20
_VARYING_AXES = {"c": [0], "cut": [0], "d": [0], "grid": [0]}


class Exportable(torch.nn.Module):
    def __init__(self, case, dtype=torch.float64, device=DEVICE):
        super().__init__()
        self.case, self.dtype, self.device = case, dtype, device
        self.net = Operands(case, [], device=device).net.to(dtype).eval()

    def inputs(self, lengths):
        lengths = self.case.fit(lengths)
        operands = Operands(self.case, lengths, BOUND - max(lengths, default=0), self.device)
        tensors = operands.ragged | {name: x for name, x in operands.dense.items() if name in self.case.names}
        for name in operands.ragged:
            tensors[f"{name}_offsets"] = torch.tensor([0, *operands.lengths_of[name]], device=self.device).cumsum(0)
        return {name: x.detach().to(self.dtype) if x.is_floating_point() else x for name, x in tensors.items()}

    def dynamic_shapes(self, inputs):
        def axes(name):
            return [0] if name.endswith("_offsets") or f"{name}_offsets" in inputs else _VARYING_AXES.get(name, [])

        return ({name: dict.fromkeys(axes(name), torch.export.Dim.DYNAMIC) for name in inputs},)

    def forward(self, inputs):
        names = inputs | {"net": self.net}
        for name in inputs:
            if f"{name}_offsets" in inputs:
                names[name] = JaggedTensor(inputs[name], inputs[f"{name}_offsets"], BOUND + (name == "z"))
        names |= {f"{name}t": names[name].transpose(1, 2) for name in "xy" if f"{name}t" in self.case.names}
        results = results_of(self.case.evaluate(self.case.expression, names))
        parts = [(x.values(), x.offsets()) if isinstance(x, JaggedTensor) else (x,) for x in results]
        return [x for part in parts for x in part]
