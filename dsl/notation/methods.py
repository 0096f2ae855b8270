"""Python's spellings of the table: attributes, operators, subscripts and NumPy's functions.

`dsl/te/tracing/patches.py` puts these on TVM's classes. Each takes TVM's own method first.
"""

import functools
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from tvm import ir, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedAttributeError
from opkiln.dsl.notation import sizes, table
from opkiln.dsl.notation.operands import dtype_name, is_array, plain
from opkiln.dsl.notation.overwriting import keeping_history, key_in_place, overwrite
from opkiln.dsl.notation.stages import lifted
from opkiln.dsl.notation.table import FUNCTIONS, call
from opkiln.dsl.operators.sizes import shape_of
from opkiln.dsl.te.tracing.questions import Original, has_axis, is_scalar
from opkiln.dsl.te.tracing.state import caller, current, instruction, is_library, users_line

PROPERTIES = ("T", "mT", "data", "device", "is_cuda", "is_nested")
# By the name of Python's special method.
OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul", "neg", "abs")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "invert": "bitwise_not",
    "pos": "positive",
}
# TOPI has always done these, and programs rely on its dtypes and on the graphs that it makes.
_BY_TOPI = ("add", "sub", "mul", "truediv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_UFUNCS = {"subtract": "sub", "multiply": "mul", "divide": "truediv", "equal": "eq", "add": "add"}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _is_notation() -> bool:
    return caller().f_globals.get("__name__", "").startswith("opkiln.dsl.notation")


def _is_row(value: Any) -> bool:
    return isinstance(value, te.TensorSlice) and len(value.indices) < value.tensor.ndim


def _is_whole(value: Any) -> bool:
    return isinstance(value, te.Tensor) or is_array(value) or _is_row(value)


def method_key(name: str) -> str | None:
    return next((key for key in (f"Tensor.{name}", name) if key in FUNCTIONS), None)


def attribute(original: Original, x: Any, name: str) -> Any:
    """Return a method or a property of a tensor, or of one of its elements."""
    if name.startswith("_") or (is_library(caller()) and not _is_notation()):
        raise AttributeError(f"{type(x).__name__!r} object has no attribute {name!r}")
    if key := method_key(name):
        return call(key, x) if name in PROPERTIES else functools.partial(call, key, x)
    if key := key_in_place(name):
        return functools.partial(overwrite, name, key, x)
    if name in ("dtype", "shape", "ndim") and isinstance(whole := plain(x), te.Tensor):
        return getattr(whole, name)
    raise UnsupportedAttributeError(table.why_missing(name))


def apply_operator(name: str, is_reflected: bool, original: Original, *operands: Any) -> Any:
    """Carry out one of Python's operators, if an operand is a whole tensor."""
    if not any(map(_is_whole, operands)):
        return original(*operands)
    if not all(_is_whole(operand) or is_scalar(operand) for operand in operands):
        return original(*operands) if name in _BY_TOPI else NotImplemented
    if not _is_notation() and is_library(caller()) and name in _BY_TOPI:
        return original(*operands)
    is_integer_division = name == "truediv" and all(_dtype(o).startswith("int") for o in operands)
    if _is_notation() or name not in _BY_TOPI or is_integer_division:
        return call(OPERATORS[name], *operands[:: -1 if is_reflected else 1])
    if not all(isinstance(o, te.Tensor) or not _is_whole(o) for o in operands):
        label = OPERATORS[name]
        operands = tuple(table.run(label, _same, [o], {}) if _is_whole(o) else o for o in operands)
    elif isinstance(operands[0], te.Tensor) or name not in _MIRRORED:
        return table.as_autograd_has_it(_by_topi(name, is_reflected, original, operands))
    if name in _MIRRORED and not isinstance(operands[0], te.Tensor):
        name, operands = _MIRRORED[name], operands[::-1]
    return getattr(operator, name)(*operands[:: -1 if is_reflected else 1])


def _by_topi(name: str, is_reflected: bool, original: Original, operands: tuple[Any, ...]) -> Any:
    tensors = [operand for operand in operands if isinstance(operand, te.Tensor)]
    if name == "truediv" and not any(_dtype(operand) in FLOATS for operand in operands):
        frame = caller()
        message = "/ on unsigned integers or booleans gives whole numbers; begin with .float()"
        place = frame.f_code.co_filename, frame.f_lineno
        registry = frame.f_globals.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, UserWarning, *place, registry=registry)
    if not any(t.ndim for t in tensors) and any(is_scalar(o) and has_axis(o) for o in operands):
        found = original(*operands)  # a 0-d tensor beside an element, inside a te.compute
        return found.op.body[0] if isinstance(found, te.Tensor) else found
    try:
        return original(*operands)
    except RuntimeError:
        # The table divides by a zero that TVM refuses, and says in plain words what does not fit.
        return call(OPERATORS[name], *operands[:: -1 if is_reflected else 1])


def _same(value: Any) -> Any:
    return value


def _dtype(value: Any) -> str:
    if isinstance(value, te.Tensor | te.TensorSlice) or ir.is_prim_expr(value):
        return str(value.expr_ty().dtype)
    return "int64" if isinstance(value, int | np.integer) else "float32"


def subscript(original: Original, x: Any, key: Any) -> Any:
    """Return `x[key]`: an element, as in `te`, or else a tensor."""
    parts = key if isinstance(key, tuple) else (key,)
    if is_library(caller()) and not _is_notation():
        return original(x, key)
    if isinstance(x, te.Tensor) and (row := current().rows.get(x.__chandle__())):
        x = row[1]  # so that `x[0][j]` is `x[0, j]`, and makes no stage of its own
    tensor, given = (x, ()) if isinstance(x, te.Tensor) else (x.tensor, x.indices)
    parts = (*given, *parts)
    if any(isinstance(part, te.Tensor) for part in parts) and any(map(_varies, parts)):
        parts = tuple(p() if isinstance(p, te.Tensor) and not p.ndim else p for p in parts)
    if not all(is_scalar(part) and not _is_whole(part) for part in parts) or _is_notation():
        return call("Tensor.__getitem__", tensor, parts)
    if len(parts) > tensor.ndim:
        return call("Tensor.__getitem__", tensor, parts)
    if len(parts) == tensor.ndim and not (table.is_recording() or any(map(_varies, parts))):
        tensor = marks.stop_gradient(tensor)
    pairs = zip(parts, tensor.shape, strict=False)
    sliced = te.TensorSlice(tensor, tuple(n + p if _is_from_end(p) else p for p, n in pairs))
    if len(parts) == tensor.ndim or any(map(_varies, parts)):
        return sliced
    whole = te.compute(
        tensor.shape[len(parts) :],
        lambda *i: tensor(*sliced.indices, *i),
        name=tensor.op.name,
        attrs={marks.VIEW: True},
    )
    current().rows[whole.__chandle__()] = whole.op.output(0), sliced
    return table.as_autograd_has_it(whole)


def _varies(part: Any) -> bool:
    return is_scalar(part) and not _is_whole(part) and has_axis(part)


def _is_from_end(part: Any) -> bool:
    return isinstance(part, int | np.integer | tirx.IntImm) and int(part) < 0


def assignment(original: Original, x: te.Tensor, key: Any, value: Any) -> None:
    parts = key if isinstance(key, tuple) else (key,)
    overwrites, frame = current().overwrites, caller()
    # `x[key] += y` has changed a view that nothing else holds, and now stores it.
    is_augmented = instruction(frame) == "STORE_SUBSCR" and instruction(frame, back=1) == "SWAP"
    is_latest = overwrites and isinstance(value, te.Tensor) and overwrites[-1].new.same_as(value.op)
    if is_augmented and is_latest:
        overwrites.pop()
    overwrite("x[...] = y", "Tensor.__setitem__", x, parts, value)


def augmented(name: str, original: Original, x: te.Tensor, other: Any) -> Any:
    """Carry out `x += y`. It binds the name to a new tensor, unless that would hide a change."""
    if _is_notation():
        return NotImplemented
    if marks.mark_of(x, marks.VIEW):
        return overwrite("an augmented assignment", OPERATORS[name], x, other)
    if table.is_recording():
        return NotImplemented
    new = getattr(operator, f"__{name}__")(x, other)
    return keeping_history(x, new) if new.shape == x.shape else new


def set_attribute(original: Original, x: te.Tensor, name: str, value: Any) -> None:
    if name in ("data", "requires_grad"):
        raise UnsupportedAttributeError(
            f"assigning to {name} is not supported in a declaration: use x.detach(), or "
            f"x + (y - x).detach() for the values of y with the gradient of x ({users_line()})"
        )
    original(x, name, value)


def length(original: Original, x: te.Tensor) -> int:
    if is_library(caller()):
        return original(x)
    return table.run("len", lambda: sizes.fixed(shape_of(x)[0]), (), {})


def rows(original: Original, x: te.Tensor) -> Iterator[te.Tensor]:
    return iter(call("unbind", x))


def on_elements(original: Original, *args: Any, **options: Any) -> Any:
    """Call one of `te`'s scalar functions, on each element if it is given whole tensors."""
    if not any(map(_is_whole, args)):
        return original(*args, **options)

    def mapped(*operands: Any) -> Any:
        return lifted("map", functools.partial(original, **options), operands)

    return table.run("a function of te", mapped, args, {})


def numpy_function(x: Any, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    """Carry out `np.exp(x)`, or an operator that has a NumPy array or number on its left."""
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}_{method}"
    operands = tuple(o.item() if isinstance(o, np.generic) else o for o in operands)
    if name in _UFUNCS and not options:
        whole = (table.run(name, _same, [o], {}) if is_array(o) else o for o in operands)
        return getattr(operator, _UFUNCS[name])(*whole)
    return call({"power": "pow", "invert": "bitwise_not"}.get(name, name), *operands, **options)


def is_dtype(original: Original, dtype: Any, other: Any) -> Any:
    """Compare a tensor's dtype with one of PyTorch's too."""
    is_torch_dtype = (type(other).__module__, type(other).__name__) == ("torch", "dtype")
    return original(dtype, str(other).removeprefix("torch.") if is_torch_dtype else other)


def converted(original: Original, x: te.Tensor, dtype: Any, span: Any = None) -> te.Tensor:
    is_named = isinstance(dtype, str | ir.PrimType)
    return table.as_autograd_has_it(original(x, dtype if is_named else dtype_name(dtype), span))
