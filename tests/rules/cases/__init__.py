"""The table of operator cases. It drives the tests of values, gradients, scale and device reads, and the docs.

Every public module here is one family of operators, found automatically, with a list `CASES`:

    CASES = [
        *each("x.sum(1); torch.sum(xt, -1)"),                   # the same expression on each row alone
        *each("x[:, -1]; x[:, 0]", min_len=1, reads="lengths"),
        Case("x.max(1)", empty=(-inf, -1)),                     # torch refuses an empty row; this is our result
        Case("F.mse_loss(x, y)", joined=True),                  # the same expression on all values as one row
        Case("x[1:3]", "[x[1], x[2]]", min_rows=3),             # an expected value of its own
        Case("net(xt)", net="nn.Conv1d(6, 4, 3, padding=1)", min_len=1),
    ]

An expression gives a tensor or a tuple of them. A dense result of a row-by-row case has its batch axis first.
`Case` explains each option. An expression sees `torch`, `F`, `nn`, `aten`, `jagged`, `inf`, whatever its family's
module defines, and these operands. The real ones are float64, and their gradients are compared.

    x, y    jagged [B, j, 6], on equal but separate offsets     c       [B, 1, 6]
    xt, yt  x and y as [B, 6, j]                                d       [B, S, 6], with S above the bound
    z       jagged [B, k, 6], on other lengths                  table   [S, 6]
    ids     jagged [B, j], integers from 0 to 5                 v, m    [6] and [6, 6]
    cut     [B], an integer from 0 to the length of each row    picks   the indices [5, 1]
    square  [S, S]                                              grid    [B, 2, S, S]

On one row alone, `c`, `d`, `grid` and `cut` keep that row's line, and `d` and `table` stop at its length. In an
expected expression a jagged name is a list of rows without the batch axis; a list stands for rows, and a tensor for
itself.

Cases also run on the CPU and the meta device whatever the machine, so a helper makes tensors on its operand's device.
After a change here, run `python -m tests.rules.operators_page`.
"""

import dataclasses
import importlib
import pkgutil

from tests.rules.cases._case import Case, each

__all__ = ["TABLE", "Case", "each"]

TABLE = [
    dataclasses.replace(case, family=module.name)
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
]
