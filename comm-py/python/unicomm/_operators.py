"""What the compiled part asks of numpy, for the types and operators that it does not know."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

_LONG_DOUBLE: dict[object, tuple[np.ufunc, float]] = {
    None: (np.add, 0),
    "sum": (np.add, 0),
    "prod": (np.multiply, 1),
    "min": (np.minimum, np.inf),
    "max": (np.maximum, -np.inf),
}


def type_of(array: Any) -> np.dtype[Any]:
    """The compiled part brings the numbers that it knows into the machine's byte order."""
    dtype: np.dtype[Any] = np.asarray(array).dtype
    return dtype.newbyteorder("=") if dtype.kind in "iufc" and dtype.char not in "gG" else dtype


def on_bytes(op: Any, array: Any) -> tuple[Callable[[bytes, bytes], bytes], bytes]:
    """`op` as a function of the bytes of `array`'s elements, and the bytes of its identity or of zero."""
    dtype = type_of(array)
    if callable(op):
        function, identity = op, getattr(op, "identity", None)
    elif not (op is None or isinstance(op, str)):
        raise TypeError(f"`op` must be a name such as 'sum' or a function of two elements, not {op!r}")
    elif op in _LONG_DOUBLE and (dtype.char == "g" or dtype.char == "G" and op not in ("min", "max")):
        function, identity = _LONG_DOUBLE[op]
    else:
        raise TypeError(f"{dtype} has no operator {op or 'sum'}; convert it, or pass a function")

    def to_bytes(value: Any) -> bytes:
        element = np.zeros(1, dtype)
        element[0] = value
        return element.tobytes()

    def combine(left: bytes, right: bytes) -> bytes:
        return to_bytes(function(np.frombuffer(left, dtype)[0], np.frombuffer(right, dtype)[0]))

    return combine, bytes(dtype.itemsize) if identity is None else np.array(identity).astype(dtype).tobytes()


def type_in_file(array: Any) -> str:
    """The name in a .npy file of the elements that the compiled part sees in `array`."""
    dtype = type_of(array)
    if dtype.kind == "V":
        raise TypeError(f"a .npy file here holds plain types, not {dtype}; view it as one, such as uint16")
    return dtype.str
