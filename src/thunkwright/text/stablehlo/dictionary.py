"""An MLIR dictionary by itself, such as `{side = 76 : ui8}`, as Python and NumPy values."""

from typing import Any

import numpy as np

from thunkwright.errors import ParseError, Source
from thunkwright.ir import DType
from thunkwright.text.stablehlo.attribute_parser import AttributeParser
from thunkwright.text.stablehlo.dense import Dense


def parse_dictionary(source: Source, numpy_scalars: bool) -> dict[str, Any]:
    """With `numpy_scalars`, numbers keep their types."""
    entries: dict[str, Any] = _DictionaryParser(source, numpy_scalars).attribute()
    return entries


class _DictionaryParser(AttributeParser):
    def __init__(self, source: Source, numpy_scalars: bool) -> None:
        super().__init__(source)
        self._numpy_scalars = numpy_scalars

    def attribute(self) -> Any:
        value = super().attribute()
        if isinstance(value, Dense):
            return np.broadcast_to(value.array, value.shape.dims)
        return dict(value) if isinstance(value, dict) else value

    def typed(self, value: Any, dtype: DType | None) -> Any:
        if dtype is None or not (self._numpy_scalars or isinstance(value, list)):
            return value
        try:
            return np.array(value, dtype.numpy)[()]
        except (ValueError, TypeError, OverflowError):
            raise ParseError(f"{value} does not fit {dtype}", location=self.here()) from None
