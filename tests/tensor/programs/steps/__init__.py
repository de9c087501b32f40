"""The steps that programs are made of. Each picks live tensors, and adds a line or a few.

A line is run on the library as it stands. Its model is the same text run on each row, unless the step gives another.
"""

from tests.tensor.programs.steps import edits, gradients, indices, operands, readings, reshapes, results, views
from tests.tensor.programs.steps._common import STEPS

__all__ = ["STEPS", "edits", "gradients", "indices", "operands", "readings", "reshapes", "results", "views"]
