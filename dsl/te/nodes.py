"""Looking into `te`'s expressions and operations, and the limits on their size."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import tvm_ffi
from tvm import ir, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import NO_SCAN, UnsupportedError

MAX_DEPTH = 1000  # of one stage's expression
MAX_OPERATIONS = 50_000  # in one stage's expression
MAX_STAGES = 10_000

_COMPUTE_OP = te._ffi_api.ComputeOp
(_BODY,) = te.ComputeOp.__tvm_ffi_type_info__.fields


def dtype_of(e: Any) -> str:
    return str(e.ty.dtype)


def loaded_tensor(e: Any) -> te.Tensor | None:
    """Return the tensor that `e` is an element of, if it is a load."""
    first = e.args[0] if isinstance(e, ir.Call) and e.args else None
    return first if isinstance(first, te.Tensor) else None


def operands(e: Any) -> list[Any]:
    """Return the expressions directly inside a TVM expression."""
    if isinstance(e, ir.Call):
        return [arg for arg in e.args if not isinstance(arg, te.Tensor)]
    if isinstance(e, tirx.Reduce):
        ranges = [part for axis in e.axis for part in (axis.dom.min, axis.dom.extent)]
        return [*e.source, *e.init, e.condition, *ranges]
    kind = type(e).__name__
    if kind == "Select":
        return [e.condition, e.true_value, e.false_value]
    if kind in ("Cast", "Let"):
        return [e.value, e.body] if kind == "Let" else [e.value]
    return [getattr(e, name) for name in "ab" if hasattr(type(e), name)]


def variables_in(root: Any) -> list[Any]:
    """Return the variables that an expression mentions."""
    seen, pending = {}, [root]
    while pending:
        if (e := pending.pop()).__chandle__() not in seen:
            seen[e.__chandle__()] = e
            pending += operands(e)
    return [e for e in seen.values() if isinstance(e, tirx.Var)]


def tensors_read(stage: str, roots: list[Any]) -> list[te.Tensor]:
    """Return the tensors that a stage loads from, and refuse a stage that is too large."""
    found = []
    # Each node with its height, which is known once its operands have been visited.
    heights: dict[int, tuple[Any, int]] = {}
    stack: list[tuple[Any, list[Any] | None]] = [(root, None) for root in reversed(roots)]
    while stack:
        e, inner = stack.pop()
        if inner is not None:
            height = 1 + max([heights[part.__chandle__()][1] for part in inner], default=0)
            heights[e.__chandle__()] = e, height
            if height > MAX_DEPTH:
                _refuse_expression(stage, roots)
        elif e.__chandle__() not in heights:
            heights[e.__chandle__()] = e, 0
            if len(heights) > MAX_OPERATIONS:
                _refuse_expression(stage, roots)
            if (tensor := loaded_tensor(e)) is not None:
                found.append(tensor)
            stack.append((e, inner := operands(e)))
            stack += [(part, None) for part in reversed(inner)]
    return found


def operations_in_order(tensors: Sequence[te.Tensor], done: Any = ()) -> Iterator[Any]:
    """Yield the operations that `tensors` need, producers first, skipping those in `done`."""
    seen, earlier = set(), len(done)
    stack = [(tensor.op, False) for tensor in reversed(tensors)]
    while stack:
        operation, is_ready = stack.pop()
        if is_ready:
            yield operation
        elif operation not in seen and operation not in done:
            seen.add(operation)
            if earlier + len(seen) > MAX_STAGES:
                refuse_stages(tensors)
            stack.append((operation, True))
            stack += [(tensor.op, False) for tensor in reversed(_predecessors(operation))]


def reaches(tensors: Sequence[te.Tensor], wanted: Any, avoided: Any) -> bool:
    """Return whether `tensors` need the operation `wanted`, other than through `avoided`."""
    return any(operation.same_as(wanted) for operation in operations_in_order(tensors, {avoided}))


def compute_op(name: str, tag: str, attrs: Any, axes: Sequence[Any], body: Sequence[Any]) -> Any:
    """Return a `te.ComputeOp`, made without TVM's check for misplaced reductions.

    That check walks a shared value once for each use, which takes exponential time. The reader
    refuses the same things.
    """
    if not all(map(ir.is_prim_expr, body)):
        return _COMPUTE_OP(name, tag, attrs, axes, body)
    operation = _COMPUTE_OP(name, tag, attrs, axes, _blank(body))
    _BODY.setter(operation, body)
    return operation


def comm_reducer(left: Any, right: Any, results: Any, identity: Any) -> Any:
    """Return a `tirx.CommReducer`, made without TVM's exponential walk over `results`."""
    # The walk only gives the operands their identity's dtype.
    pairs = zip(left, identity, strict=False)
    is_typed = all(ir.is_prim_expr(e) and dtype_of(e) == dtype_of(side) for side, e in pairs)
    if not is_typed or len(results) != len(left) or not all(map(ir.is_prim_expr, results)):
        return tirx.CommReducer(left, right, results, identity)
    reducer = tirx.CommReducer(left, right, left, identity)
    swapped = dict(zip(("lhs", "rhs", "result"), (left, right, results), strict=True))
    for field in tirx.CommReducer.__tvm_ffi_type_info__.fields:
        if field.name in swapped:
            field.setter(reducer, list(swapped[field.name]))
    return reducer


def refuse_stages(chain: Any) -> NoReturn:
    _never_free(chain)
    raise UnsupportedError(
        f"the declaration has over {MAX_STAGES} stages, the most allowed; "
        "build it as several kernels"
    )


def _refuse_expression(stage: str, roots: list[Any]) -> NoReturn:
    _never_free(roots)
    raise UnsupportedError(
        f"the expression of stage {stage} is too large: at most {MAX_OPERATIONS} operations "
        f"nested {MAX_DEPTH} deep are allowed; write it as a reduction, or in several stages"
    )


def _never_free(chain: Any) -> None:
    """Leak `chain`: TVM's destructors recurse, so freeing it could overflow the stack."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(chain))


def _blank(body: Sequence[Any]) -> Sequence[Any]:
    """Return expressions with the dtypes and reduction axes of `body`, and nothing to walk."""
    first = body[0]
    if not any(isinstance(e, tirx.Reduce) for e in body):
        return [tirx.Var("blank", e.ty) for e in body]
    if not is_one_reduction(body):
        return body  # for TVM to compare
    sources = tvm_ffi.Array([tirx.Var("blank", source.ty) for source in first.source])
    own = first.combiner
    reducer = tirx.CommReducer(own.lhs, own.rhs, own.lhs, own.identity_element)
    always, init = tirx.const(True, "bool"), tvm_ffi.Array([])
    return [tirx.Reduce(reducer, sources, first.axis, always, e.value_index, init) for e in body]


def is_one_reduction(body: Sequence[Any]) -> bool:
    return all(isinstance(e, tirx.Reduce) for e in body) and all(
        getattr(e, part).same_as(getattr(body[0], part))
        for e in body
        for part in ("combiner", "source", "condition")
    )


def _predecessors(operation: Any) -> list[te.Tensor]:
    if isinstance(operation, te.PlaceholderOp):
        return []
    if isinstance(operation, te.ScanOp):
        raise UnsupportedError(f"stage {operation.name} is {NO_SCAN}")
    if isinstance(operation, te.ExternOp):
        return list(operation.inputs)
    if not isinstance(operation, te.ComputeOp):
        raise UnsupportedError(
            f"stage {operation.name} is a {type(operation).__name__}; use te.compute"
        )
    first = operation.output(0)
    custom = marks.mark_of(first, marks.CUSTOM_GRADIENT)
    return [
        *(marks.mark_of(first, marks.DERIVED_FROM) or ()),
        *(custom[0].inputs if custom else ()),
        *tensors_read(operation.name, list(operation.body)),
    ]
