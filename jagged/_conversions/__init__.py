"""Other libraries' forms of ragged data. Each module converts one of them in both directions."""

from jagged import _tensor
from jagged._conversions.arrow import from_arrow, to_arrow
from jagged._conversions.nested import from_nested, to_nested
from jagged._conversions.packed import from_packed, to_packed

__all__ = ["from_arrow", "from_nested", "from_packed"]

_tensor.exporters.update(arrow=to_arrow, nested=to_nested, packed=to_packed)
