"""Every change to TVM's classes and functions.

They are in place only while some thread runs a declaration, and act only on that thread. Other
users of TVM in the process see no change.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from tvm import te, tirx, topi
from tvm.ir import _overload_prim_expr as overloads
from tvm.ir.expr import ExprOperand, ExprWithOp
from tvm.ir.prim import _ffi_api as prim
from tvm.runtime import _ffi_node_api as node_api

from opkiln.dsl.process import fork_safe_lock
from opkiln.dsl.te import nodes
from opkiln.dsl.te.nodes import MAX_STAGES
from opkiln.dsl.te.tracing import arithmetic, questions, shapes
from opkiln.dsl.te.tracing.state import DECLARING, current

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


_SCALARS = (ExprOperand, overloads.ExprOp)
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_COMPARISONS |= {"gt": "greater", "ge": "greater_equal"}
_TOPI = ("add", "subtract", "multiply", "divide", "maximum", "minimum", *_COMPARISONS.values())
_TOPI += ("power", "mod", "floor_divide", "floor_mod")
_CONVERSIONS: dict[str, Any] = {"int": int, "float": float, "index": operator.index, "round": round}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Min", "Max", *map(str.upper, _COMPARISONS))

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
    (ExprOperand, "__abs__"): _plain(te.abs),
    (ExprOperand, "__pos__"): _plain(lambda e: e),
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
    (tirx.op, "CommReducer"): _plain(nodes.comm_reducer),
    (te._ffi_api, "ComputeOp"): _plain(lambda *args: _counted(nodes.compute_op(*args))),
}

_lock = fork_safe_lock()
_users = 0


@contextlib.contextmanager
def patched() -> Iterator[None]:
    _count_user(1)
    try:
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
    return [
        (owner, name, vars(owner).get(name, _ABSENT), _dispatcher(owner, name, patch))
        for (owner, name), patch in PATCHES.items()
    ]


def _dispatcher(owner: Any, name: str, patch: Callable[..., Any]) -> Any:
    def unsupported(value: Any, *args: Any) -> Any:
        raise TypeError(f"{type(value).__name__} does not support {name}")

    found = getattr(owner, name, unsupported)
    original = found.__get__ if isinstance(found, property) else found

    def dispatch(*args: Any, **options: Any) -> Any:
        if DECLARING.get() is None:
            return original(*args, **options)
        return patch(original, *args, **options)

    return property(dispatch) if isinstance(found, property) else dispatch
