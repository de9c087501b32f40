"""Other libraries' forms of ragged data. Each module converts one of them in both directions."""

from jagged._data.arrow import from_arrow, to_arrow
from jagged._data.nested import from_nested, to_nested
from jagged._data.packed import from_packed, to_packed
from jagged._tensor import tensor

__all__ = ["from_arrow", "from_nested", "from_packed"]

tensor.exporters.update(arrow=to_arrow, nested=to_nested, packed=to_packed)
