"""Random operands for a case, and the forms in which the library and the oracle get them."""

import copy

import torch

import jagged
from tests.oracle import DEVICE

WIDTH = 6
_TRANSPOSED = {"xt": "x", "yt": "y"}


class Operands:
    """Only those that the case names are made, since `d` takes rows times `max_len`."""

    def __init__(self, case, lengths, slack=0, device=DEVICE):
        def real(*shape):
            return torch.randn(*shape, WIDTH, dtype=torch.float64).to(device).requires_grad_()

        torch.manual_seed(0)
        words = case.names | {source for name, source in _TRANSPOSED.items() if name in case.names}
        self.lengths, self.slack, self.device = lengths, slack, device
        self.transposed = {name: source for name, source in _TRANSPOSED.items() if name in words}
        rows, columns = len(lengths), max(lengths, default=0) + slack + 2
        columns += columns == rows  # or a table could be one of rows

        others = [length + row % 2 for row, length in enumerate(reversed(lengths))]
        self.lengths_of = {"x": lengths, "y": lengths, "z": others, "ids": lengths}
        self.ragged = {name: real(sum(self.lengths_of[name])) for name in "xyz" if name in words}
        if "ids" in words:
            self.ragged["ids"] = torch.randint(WIDTH, (sum(lengths),)).to(device)

        shapes = {"c": (rows, 1), "d": (rows, columns), "table": (columns,), "v": (), "m": (WIDTH,)}
        self.dense = {name: real(*shape) for name, shape in shapes.items() if name in words}
        for name, shape in {"square": (columns, columns), "grid": (rows, 2, columns, columns)}.items():
            if name in words:
                self.dense[name] = torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()
        self.dense["picks"] = torch.tensor([5, 1], device=device)
        self.dense["cut"] = (torch.rand(rows) * (torch.tensor(lengths) + 1)).long().to(device)

        self.net = case.evaluate(case.net, {}).to(device, torch.float64) if case.net else torch.nn.Identity()
        self.oracle_net = copy.deepcopy(self.net)

    def leaves(self, net):
        return [leaf for leaf in (*self.ragged.values(), *self.dense.values(), *net.parameters()) if leaf.requires_grad]

    def as_jagged(self, build=jagged.from_lengths):
        """What the library gets. `build` takes values, lengths and a bound."""
        batches = {
            name: build(values, self.lengths_of[name], max(self.lengths_of[name], default=0) + self.slack)
            for name, values in self.ragged.items()
        }
        return self._with_transposed(batches) | self.dense | {"net": self.net}

    def as_lists(self):
        rows = {name: list(values.split(self.lengths_of[name])) for name, values in self.ragged.items()}
        transposed = {name: [row.T for row in rows[source]] for name, source in self.transposed.items()}
        return rows | transposed | self.dense | {"net": self.oracle_net}

    def each_row(self, rows=slice(None)):
        """For each of these rows, the operands of a dense batch of one."""
        whole = self.as_lists()
        for row, length in list(enumerate(self.lengths))[rows]:
            line = slice(row, row + 1)
            parts = {"c": line, "cut": line, "grid": line, "d": (line, slice(length)), "table": slice(length)}
            alone = self._with_transposed({name: whole[name][row][None] for name in self.ragged})
            yield whole | alone | {name: whole[name][part] for name, part in parts.items() if name in whole}

    def as_one_row(self):
        """A dense batch of one that holds all the values, with each dense operand as those values meet it."""
        counts = torch.tensor(self.lengths, device=self.device)
        row = torch.repeat_interleave(counts)[None]
        place = torch.arange(row.size(1), device=self.device) - (counts.cumsum(0) - counts)[row]
        parts = {"c": (row, 0), "d": (row, place), "table": place[0]}
        met = {name: self.dense[name][part] for name, part in parts.items() if name in self.dense}
        joined = self._with_transposed({name: values[None] for name, values in self.ragged.items()})
        return joined | self.dense | met | {"net": self.oracle_net}

    def _with_transposed(self, batches):
        return batches | {name: batches[source].transpose(1, 2) for name, source in self.transposed.items()}
