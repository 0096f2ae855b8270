"""Every change to TVM's classes and functions.

They are in place only while some thread runs a declaration, and act only on that thread. Other
users of TVM in the process see no change. What whole tensors do is in `dsl/notation/`, a layer
above this one, which is fetched by name.
"""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tvm import ir, te, tirx, topi
from tvm.ir import _overload_prim_expr as overloads
from tvm.ir.expr import ExprOperand, ExprWithOp
from tvm.ir.prim import _ffi_api as prim
from tvm.runtime import _ffi_node_api as node_api

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.process import fork_safe_lock, room_to_recurse
from opkiln.dsl.te import nodes
from opkiln.dsl.te.nodes import MAX_STAGES
from opkiln.dsl.te.tracing import arithmetic, hoisting, questions, shapes
from opkiln.dsl.te.tracing.state import DECLARING, caller, current

# Not all that are made are used: a gradient may declare its function more than once.
_MOST_STAGES_MADE = 3 * MAX_STAGES
_ABSENT = object()


def _counted(stage: Any) -> Any:
    """Refuse a runaway loop of stages early, and not when it has ended."""
    trace = current()
    trace.stages += 1
    if trace.stages > _MOST_STAGES_MADE:
        nodes.refuse_stages(stage)
    return stage


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a replacement that has no use for the original."""
    return lambda original, *args: function(*args)


def _reducer(*parts: Any) -> Any:
    current().loose_reductions += 1
    return nodes.comm_reducer(*parts)


def _stage(name: str, tag: str, attrs: Any, axes: Any, body: Any) -> Any:
    trace = current()
    body = [e() if isinstance(e, te.Tensor) and not e.ndim else e for e in body]
    if all(map(ir.is_prim_expr, body)) and trace.loose_reductions:
        trace.loose_reductions -= any(isinstance(e, tirx.Reduce) for e in body)
        if trace.loose_reductions:
            with room_to_recurse():
                body = hoisting.hoisted(name, axes, body)
    if trace.node and isinstance(body[0], tirx.Reduce):  # a note outlasts fusion
        attrs = {**(attrs or {}), marks.NOTE: marks.HOLDS + trace.node}
    return _counted(nodes.compute_op(trace.node or name, tag, attrs, axes, body))


def _scan(name: str, tag: str, attrs: Any, axis: Any, *tensors: Any) -> Any:
    inits, updates, states, _ = tensors  # the list of inputs is only a hint
    return _counted(nodes.scan_op(name, tag, attrs, inits, updates, states))


@functools.cache
def notation(module: str) -> Any:
    return importlib.import_module(f"opkiln.dsl.notation.{module}")


def _method(name: str, *leading: Any) -> Callable[..., Any]:
    return lambda *args, **options: getattr(notation("methods"), name)(*leading, *args, **options)


class _WhileDeclaring:
    """An attribute that other threads do not find, for what libraries look up on a class."""

    def __init__(self, value: Callable[[], Any]) -> None:
        self._value = value

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if DECLARING.get() is None:
            raise AttributeError("this attribute exists only in a declaration")
        return self._value()


_SCALARS = (ExprOperand, overloads.ExprOp)
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_COMPARISONS |= {"gt": "greater", "ge": "greater_equal"}
_TOPI = ("add", "subtract", "multiply", "divide", "maximum", "minimum", *_COMPARISONS.values())
_TOPI += ("power", "mod", "floor_divide", "floor_mod")
_CONVERSIONS: dict[str, Any] = {"int": int, "float": float, "index": operator.index, "round": round}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Min", "Max", *map(str.upper, _COMPARISONS))
_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_BINARY += ["lshift", "rshift"]
_OPERATORS = {f"__{name}__": (name, False) for name in (*_BINARY, *_COMPARISONS)}
_OPERATORS |= {f"__{name}__": (name, False) for name in ("neg", "pos", "abs", "invert")}
_OPERATORS |= {f"__r{name}__": (name, True) for name in _BINARY}
_ELEMENTS = (te.TensorSlice, *_SCALARS)
_SCALAR_FUNCTIONS = ["abs", "floor", "ceil", "trunc", "round", "nearbyint", "isnan", "isinf"]
_SCALAR_FUNCTIONS += ["isfinite", "_OpPow", "_OpMin", "_OpMax", "_OpIfThenElse"]

# By owner and name, a replacement that takes the original as its first argument.
PATCHES: dict[tuple[Any, str], Callable[..., Any]] = {
    # Python's questions
    **{(owner, "__bool__"): questions.truth for owner in (*_SCALARS, te.TensorSlice)},
    (overloads.EqualOp, "__bool__"): questions.truth_of_comparison,
    (overloads.NotEqualOp, "__bool__"): questions.truth_of_comparison,
    (tirx.IntImm, "__eq__"): questions.equality,
    (tirx.IntImm, "__ne__"): questions.equality,
    (topi.utils, "equal_const_int"): questions.is_the_number,
    (ExprWithOp, "__hash__"): questions.hash_of,
    **{
        (owner, f"__{name}__"): questions.conversion(convert)
        for owner in (*_SCALARS, te.TensorSlice)
        for name, convert in _CONVERSIONS.items()
    },
    # Whole tensors
    (te.Tensor, "shape"): shapes.shape_of,
    (te.Tensor, "__bool__"): questions.truth_of_tensor,
    **{
        (te.Tensor, f"__{method}__"): questions.comparison_of_tensors(name)
        for method, name in _COMPARISONS.items()
    },
    **{(topi.cpp, name): lambda *a: _counted(arithmetic.tensor_operation(*a)) for name in _TOPI},
    # Sizes as numbers
    **{(owner, "__truediv__"): arithmetic.true_division for owner in _SCALARS},
    **{(owner, "__rtruediv__"): arithmetic.true_division for owner in _SCALARS},
    **{(owner, "__pow__"): _plain(arithmetic.power) for owner in _SCALARS},
    **{(owner, "__rpow__"): _plain(lambda b, a: arithmetic.power(a, b)) for owner in _SCALARS},
    (te.TensorSlice, "__pow__"): _plain(lambda a, b: a.asobject() ** b),
    (te.TensorSlice, "__rpow__"): _plain(lambda b, a: a ** b.asobject()),
    **{(owner, "__abs__"): _plain(te.abs) for owner in (ExprOperand, te.TensorSlice)},
    **{(owner, "__pos__"): _plain(lambda e: e) for owner in (ExprOperand, te.TensorSlice)},
    (ExprOperand, "__divmod__"): _plain(lambda a, b: (a // b, a % b)),
    (ExprOperand, "__rdivmod__"): _plain(lambda b, a: (a // b, a % b)),
    # NumPy's function of an unknown object calls the method of its own name.
    **{(ExprOperand, f): _plain(getattr(te, f)) for f in ("sqrt", "exp", "log", "log2", "log10")},
    (node_api, "_const"): arithmetic.constant,
    (tirx.op, "call_intrin"): arithmetic.intrinsic,
    # Python's floats
    **{(prim, f"_Op{name}"): arithmetic.operation() for name in _ARITHMETIC},
    (ExprOperand, "__neg__"): arithmetic.negation,
    (prim, "_OpIfThenElse"): arithmetic.operation(skip=1),
    (prim, "_cast"): arithmetic.explicit_cast,
    # TVM's faults
    (tirx._ffi_api, "_OpPow"): arithmetic.quiet_power,
    (tirx._ffi_api, "_OpLogAddExp"): arithmetic.log_add_exp,
    (topi.cpp, "log_add_exp"): arithmetic.log_add_exp_of_tensors,
    (tirx.op, "CommReducer"): _plain(_reducer),
    (te._ffi_api, "ComputeOp"): _plain(_stage),
    (te._ffi_api, "ScanOp"): _plain(_scan),
}

# The same for whole-tensor notation. Its original is the replacement above, if there is one.
NOTATION: dict[tuple[Any, str], Callable[..., Any]] = {
    **{(owner, "__getattr__"): _method("attribute") for owner in (te.Tensor, *_ELEMENTS)},
    **{
        (owner, special): _method("apply_operator", *meaning)
        for owner in (te.Tensor, te.TensorSlice, ExprOperand)
        for special, meaning in _OPERATORS.items()
    },
    **{(owner, "__getitem__"): _method("subscript") for owner in (te.Tensor, te.TensorSlice)},
    (te.Tensor, "__setattr__"): _method("set_attribute"),
    (te.Tensor, "__setitem__"): _method("assignment"),
    **{(te.Tensor, f"__i{name}__"): _method("augmented", name) for name in _BINARY},
    (te.Tensor, "__iter__"): _method("rows"),
    (te.Tensor, "__len__"): _method("length"),
    (te.Tensor, "astype"): _method("converted"),
    (ir.PrimType, "__eq__"): _method("is_dtype"),
    (prim, "convert"): lambda original, x: x if isinstance(x, te.Tensor) else original(x),
    (tirx.op, "_primexpr_ty"): lambda original, x: (
        x.dtype if isinstance(x, te.Tensor) else original(x)
    ),
    (tirx.op, "call_intrin"): _method("on_elements"),
    **{
        (owner, name): _method("on_elements")
        for owner in (prim, tirx._ffi_api)
        for name in _SCALAR_FUNCTIONS
        if hasattr(owner, name)
    },
}
ATTRIBUTES: dict[tuple[Any, str], Callable[[], Any]] = {
    **{
        (owner, "__torch_function__"): lambda: notation("pytorch").torch_function
        for owner in (te.Tensor, shapes.Shape, *_ELEMENTS)
    },
    (ir.PrimType, "__torch_function__"): lambda: notation("pytorch").for_a_dtype(caller()),
    (te.Tensor, "__array_ufunc__"): lambda: notation("methods").numpy_function,
}

_lock = fork_safe_lock()
_users = 0


@contextlib.contextmanager
def patched() -> Iterator[None]:
    _count_user(1)
    try:
        has_torch = sys.modules.get("torch") is not None
        with notation("pytorch").watching() if has_torch else contextlib.nullcontext():
            yield
    finally:
        _count_user(-1)


def _count_user(change: int) -> None:
    global _users
    with _lock:
        was_patched, _users = _users > 0, _users + change
        if was_patched == (_users > 0):
            return
        for owner, name, original, replacement in _swaps():
            if (value := original if was_patched else replacement) is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


@functools.cache
def _swaps() -> list[tuple[Any, str, Any, Any]]:
    made: dict[tuple[Any, str], Any] = {}
    for place, patch in (*PATCHES.items(), *NOTATION.items()):
        made[place] = _dispatcher(*place, patch, made.get(place))
    made |= {place: _WhileDeclaring(value) for place, value in ATTRIBUTES.items()}
    made[ir.PrimType, "is_floating_point"] = property(lambda dtype: str(dtype) in FLOATS)
    if sys.modules.get("torch"):
        for (owner, name), patch in notation("pytorch").PATCHES.items():
            named = functools.wraps(getattr(owner, name), updated=())
            made[owner, name] = named(_dispatcher(owner, name, patch, None))
        made |= notation("pytorch").REPLACEMENTS
    return [(*place, vars(place[0]).get(place[1], _ABSENT), new) for place, new in made.items()]


def _dispatcher(owner: Any, name: str, patch: Callable[..., Any], earlier: Any) -> Any:
    def unsupported(value: Any, *args: Any) -> Any:
        if name == "__getattr__":
            raise AttributeError(f"{type(value).__name__!r} object has no attribute {args[0]!r}")
        if name.replace("__i", "__") in _OPERATORS and args:
            return NotImplemented
        raise TypeError(f"{type(value).__name__} does not support {name}")

    found = earlier or getattr(owner, name, unsupported)
    original = found.__get__ if isinstance(found, property) else found

    def dispatch(*args: Any, **options: Any) -> Any:
        if DECLARING.get() is None:
            return original(*args, **options)
        return patch(original, *args, **options)

    return property(dispatch) if isinstance(found, property) else dispatch
