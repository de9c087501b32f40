"""Copies that stand for views, but whose base is out of reach. `_origin.py` has those that stay linked."""

from typing import Any, NamedTuple, NoReturn


class Unreachable(NamedTuple):
    """The origin of a copy that stands for a view, if edits cannot be written back. It refuses them."""

    reason: str

    def detached(self) -> "Unreachable":
        return self

    def refresh(self) -> None:
        """Without a base there is nothing to take in."""

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A deep copy stands alone."""

    def edit(self, *arguments: Any) -> NoReturn:
        # To torch.compile this error is a graph break, after which the real slice takes the edit.
        raise NotImplementedError(
            f"this JaggedTensor is a copy that cannot pass an in-place edit on, as {self.reason}; "
            "clone() it first, or assign to the base"
        )

    def require_passable(self, *arguments: Any) -> None:
        self.edit(*arguments)


OUTSIDE_GRAPH = Unreachable("its base is outside the compiled graph")
