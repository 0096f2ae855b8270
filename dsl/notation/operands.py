"""What a function of the table is given, as `te` tensors, Python's numbers and dtypes' names."""

import hashlib
import sys
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS, SUPPORTED, numpy_dtype
from opkiln.dsl.errors import ArgumentTypeError, UnsupportedError
from opkiln.dsl.operators.sizes import shape_of, wide
from opkiln.dsl.te.nodes import tensors_read
from opkiln.dsl.te.tracing.questions import has_axis
from opkiln.dsl.te.tracing.state import TRACE, current

_PYTHON_DTYPES = {float: "float64", int: "int64", bool: "bool"}


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) and value.dtype != object) or is_torch(value)


def plain(value: Any) -> Any:
    """Return an argument in the form that the table's functions take. Sequences become tuples."""
    if isinstance(value, te.Tensor | str):
        return value
    if isinstance(value, tuple | list | range | tvm_ffi.Array):
        return tuple(map(plain, value))
    if isinstance(value, slice):
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return bool(value.value) if value.ty.dtype == "bool" else value.value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, te.TensorSlice):
        return plain(_sliced(value))
    if isinstance(value, tirx.IterVar):
        return value.var
    if isinstance(value, tirx.expr.ExprOp) and not ir.is_prim_expr(value):
        return plain(tirx.convert(value))
    if ir.is_prim_expr(value) and tensors_read("a value", [value]) and not has_axis(value):
        return te.compute((), lambda: value, name="element")
    return _captured(value) if is_array(value) else value


def dtype_name(dtype: Any) -> str:
    """Return the name of a dtype of PyTorch, NumPy, TVM or Python."""
    if isinstance(dtype, type):
        dtype = _PYTHON_DTYPES.get(dtype) or np.dtype(dtype).name
    if (name := str(dtype).removeprefix("torch.")) not in SUPPORTED:
        raise UnsupportedError(f"dtype is {dtype}; allowed are {', '.join(SUPPORTED)}")
    return name


def literal(value: Any, dtype: str) -> Any:
    """Return a number or an expression in `dtype`."""
    if not isinstance(value, int | float):
        return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            rounded = float(numpy_dtype(dtype).type(float(value)))
        # A float32 keeps its digits, for the case that it meets a float64.
        return tirx.const(value if dtype == "float32" and abs(value) < 1e38 else rounded, dtype)
    if dtype == "bool":
        return tirx.const(bool(value), dtype)
    return tirx.const(int(np.array(int(value)).astype(dtype)), dtype)


def constant(array: Any) -> te.Tensor:
    """Return a tensor that holds the values which a NumPy array or a torch tensor has now."""
    if isinstance(array, te.Tensor):
        raise ArgumentTypeError("array is a te.Tensor; it must be a NumPy array or a torch tensor")
    values = as_numpy(array) if is_torch(array) else np.asarray(array)
    dtype = dtype_name(values.dtype.name)
    values = np.array(values, numpy_dtype(dtype), order="C")
    if values.ndim == 0 and dtype != "uint64":
        number = float(values) if dtype in FLOATS else values.item()
        return te.compute((), lambda: literal(number, dtype), name="constant")
    key = values.shape, dtype, hashlib.blake2b(values.reshape(-1).view(np.uint8).data).digest()
    known = trace.constants if (trace := TRACE.get()) else {}
    if key not in known:
        known[key] = marks.constant(values)
    return known[key]


def as_numpy(tensor: Any) -> np.ndarray:
    if tensor.requires_grad:
        raise UnsupportedError(
            f"a captured tensor of shape {tuple(tensor.shape)} requires a gradient, which it would "
            "lose as a constant; pass it as an argument, or pass the module that holds it, or "
            "use .detach() to fix its values"
        )
    dtype, host = dtype_name(tensor.dtype), tensor.cpu().resolve_neg()
    return (host.float() if dtype == "bfloat16" else host).numpy().astype(numpy_dtype(dtype))


def _captured(array: Any) -> te.Tensor:
    """Return an array as the formula that the declaration made it by, or else as a constant."""
    reference, recipe = current().recipes.get(id(array), (None, None))
    made = recipe.declare() if recipe and reference() is array else None
    return constant(array) if made is None else made


def _sliced(partial: te.TensorSlice) -> Any:
    tensor, given = partial.tensor, partial.indices
    if len(given) >= tensor.ndim:
        return partial.asobject()
    if any(has_axis(tirx.convert(position)) for position in given):
        raise UnsupportedError(
            f"a row of {tensor.op.name} is used as a whole inside a te.compute; give it an index "
            "for each axis, and reduce with te.sum or te.max"
        )
    shape = [wide(size) for size in shape_of(tensor)[len(given) :]]
    return te.compute(shape, lambda *i: tensor(*given, *i), name=tensor.op.name)
