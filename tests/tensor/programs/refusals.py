"""The errors that the docs allow where dense rows give an answer, each with the case that it is allowed in."""

import re
from typing import NamedTuple

from tests.tensor.programs.variable import Trait, Variable


class Call(NamedTuple):
    source: str
    operands: list[Variable]
    target: Variable | None  # of an edit
    through: Trait  # the traits of a view that the line takes in order to edit it, as `x[0] += 1` does
    is_recorded: bool  # whether autograd follows it
    after_spoiling: bool  # whether the program has edited memory that a derivative may need

    def edits(self, traits):
        return self.target is not None and (self.target.traits | self.through) & traits

    def uses_edited(self, traits):
        return any(operand.traits & traits and operand.has_seen_edits for operand in self.operands)


def _edit_of_borrowed_values(call):
    return call.is_recorded and call.edits(Trait.ALIAS | Trait.UNRECORDED)


def _edit_of_a_slice_without_gradients(call):
    return call.edits(Trait.LINKED) and call.target.memory.has_history


def _use_of_edited_values(call):
    return call.uses_edited(Trait.ALIAS | Trait.UNRECORDED)


def _use_of_a_stale_slice(call):
    def is_stale(x):
        if x.is_jagged and x.traits & Trait.SNAPSHOT and not x.is_view:  # a position of two ragged axes
            return True
        return x.has_seen_edits and (x.traits & Trait.SNAPSHOT or (x.traits & Trait.LINKED and x.memory.has_history))

    return any(map(is_stale, call.operands))


def _edit_under_a_plain_copy(call):
    return call.target is not None and call.target.memory.has_plain_copy


def _first_history_under_an_alias(call):
    return call.is_recorded and call.target is not None and call.target.memory.has_plain_alias


def _operand_without_a_batch_axis(call):
    rows = {x.shape[x.axes[0]] for x in call.operands if x.is_jagged}
    return "] " in call.source or any(x.is_dense and x.rank and x.shape[0] in rows for x in call.operands)


def _reshape_of_doubtful_rows(call):
    return re.search("view|reshape", call.source) and 0 in call.operands[0].model.lengths()


def _backward_after_an_edit(call):
    return call.after_spoiling and re.search(r"backward|autograd\.grad", call.source)


def _late_watch(call):
    return re.search("register_hook|retain_grad", call.source) and call.operands[0].memory.edits


def _view_of_strided_values(call):
    return ".view(" in call.source and not call.operands[0].real._values.is_contiguous()


def _dense_operand_of_flattened_values(call):
    return any(x.is_flat for x in call.operands)


REFUSALS = {
    "view of values that autograd cannot follow|is being modified inplace": _edit_of_borrowed_values,
    "this slice was taken without gradients": _edit_of_a_slice_without_gradients,
    "its base or another view of its base has been modified inplace": _use_of_edited_values,
    "is a copy, and its base has had an inplace edit": _use_of_a_stale_slice,
    "while a plain copy that stands for a view of it is alive": _edit_under_a_plain_copy,
    "gives a JaggedTensor history, which a row": _first_history_under_an_alias,
    "was built on have gained history": _use_of_edited_values,
    "could have an entry for each of the": _operand_without_a_batch_axis,
    "was flattened time first": _dense_operand_of_flattened_values,
    "could count the rows or": _reshape_of_doubtful_rows,
    "modified by an inplace operation|base has (been modified inplace|had an inplace edit)": _backward_after_an_edit,
    "after an operator had used it, and it was also edited in place": _late_watch,
    "view size is not compatible": _view_of_strided_values,
}


def reason_for(error, call):
    """The name of the case that allows this error, or None."""
    cases = (case for message, case in REFUSALS.items() if re.search(message, str(error)) and case(call))
    return next((case.__name__ for case in cases), None) if isinstance(error, (RuntimeError, ValueError)) else None
