"""Looking into `te`'s expressions and operations, and the limits on their size."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import tvm_ffi
from tvm import ir, sym, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from opkiln.dsl.te.copies import Aliases, Copy

MAX_DEPTH = 1000  # of one stage's expression
MAX_OPERATIONS = 50_000  # in one stage's expression
MAX_STAGES = 10_000
MAX_COPIES = 100_000  # stages of an imported model, which TVM never holds in one chain

_COMPUTE_OP, _SCAN_OP = te._ffi_api.ComputeOp, te._ffi_api.ScanOp
(_BODY,) = te.ComputeOp.__tvm_ffi_type_info__.fields


def dtype_of(e: Any) -> str:
    return str(e.ty.dtype)


def each_tensor(value: Any, change: Callable[..., Any], *args: Any) -> Any:
    """Return `value` with `change` applied to each tensor in it, through lists and tuples."""
    if isinstance(value, list | tuple):
        parts = [each_tensor(part, change, *args) for part in value]
        return getattr(value, "_make", type(value))(parts)
    return change(value, *args) if isinstance(value, te.Tensor) else value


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
    return [e for e in _nodes_in([root]) if isinstance(e, tirx.Var)]


def _nodes_in(roots: Sequence[Any]) -> list[Any]:
    seen, pending = {}, list(roots)
    while pending:
        if (e := pending.pop()).__chandle__() not in seen:
            seen[e.__chandle__()] = e
            pending += operands(e)
    return list(seen.values())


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


def operations_in_order(
    tensors: Sequence[te.Tensor], done: Any = (), aliases: Aliases | None = None
) -> Iterator[Any]:
    """Yield the operations that `tensors` need, producers first, skipping those in `done`.

    A scan stands for the stages of its step too.
    """
    known = functools.cache(predecessors)

    def outside(operation: Any) -> list[Any]:
        if aliases and operation in aliases:
            return [aliases[operation]]
        if not isinstance(operation, te.ScanOp):
            return known(operation)
        step = step_of(operation, done, known)
        own = {*step, *(state.op for state in operation.state_placeholder)}
        return [t for each in (operation, *step) for t in known(each) if t.op not in own]

    return _in_order(tensors, done, outside)


def step_of(
    scan: Any, done: Any = (), known: Callable[[Any], list[te.Tensor]] | None = None
) -> list[Any]:
    """Return the operations that `scan` runs at each step, in order. None of them is in `done`."""
    known = known or functools.cache(predecessors)
    states = {state.op for state in scan.state_placeholder}
    behind = [each for each in _in_order(scan.update, done, known) if each not in states]
    step = set(states)
    for operation in behind:
        if any(tensor.op in step for tensor in known(operation)):
            step.add(operation)
    if getattr(scan.init[0].shape[0], "value", None) != 0:
        step |= _looking_back(scan, behind, step)
    return [operation for operation in behind if operation in step]


def _looking_back(scan: Any, behind: Sequence[Any], step: set[Any]) -> set[Any]:
    """Return the stages that need no state, but have no value before the first step.

    One is `y[t] = f(x[t - 1])`, where the step reads only `y[t]`.
    """
    is_timely = {update.op: True for update in scan.update}
    loads: dict[Any, list[Any]] = {}
    for operation in reversed(behind):
        is_wanted = operation in step or is_timely.get(operation)
        if is_wanted and _has_rows(operation, scan.update[0].shape[0]):
            loads[operation] = [
                e for e in _nodes_in(operation.body) if loaded_tensor(e) is not None
            ]
            for e in loads[operation]:
                is_now = len(e.args) > 1 and e.args[1].same_as(operation.axis[0].var)
                is_timely[e.args[0].op] = is_now and is_timely.get(e.args[0].op, True)
    found = set[Any]()
    for operation in (each for each in behind if each in loads and each not in step):
        if any(e.args[0].op in found for e in loads[operation]) or _starts_early(operation):
            found.add(operation)
    return found


def _has_rows(operation: Any, rows: Any) -> bool:
    is_compute = isinstance(operation, te.ComputeOp) and len(operation.axis) > 0
    is_own = is_compute and not marks.mark_of(operation.output(0), marks.STEPS_OF)
    return is_own and _are_equal(operation.axis[0].dom.extent, rows)


def _starts_early(operation: Any) -> bool:
    """Return whether row `t` of a stage reads at `t - 1` or the like, and never tests `t`."""
    time, parts = operation.axis[0].var, _nodes_in(operation.body)

    def is_back(e: Any) -> bool:
        if not isinstance(e, tirx.Sub):
            return False
        return is_back(e.a) or (e.a.same_as(time) and getattr(e.b, "value", 0) > 0)

    tests = [e for e in parts if dtype_of(e) == "bool" and not tensors_read(operation.name, [e])]
    is_guarded = any(v.same_as(time) for test in tests for v in variables_in(test))
    indices = [i for e in parts if loaded_tensor(e) is not None for i in operands(e)]
    return not is_guarded and any(map(is_back, indices))


def _in_order(
    tensors: Sequence[te.Tensor], done: Any, before: Callable[[Any], list[te.Tensor]]
) -> Iterator[Any]:
    seen, earlier, copies = set(), len(done), 0
    stack = [(tensor.op, False) for tensor in reversed(tensors)]
    while stack:
        operation, is_ready = stack.pop()
        if is_ready:
            yield operation
        elif operation not in seen and operation not in done:
            seen.add(operation)
            copies += isinstance(operation, Copy)
            if copies > MAX_COPIES:
                refuse_stages(tensors, MAX_COPIES)
            if earlier + len(seen) - copies > MAX_STAGES:
                refuse_stages(tensors)
            stack.append((operation, True))
            stack += [(tensor.op, False) for tensor in reversed(before(operation))]


def follow_dependence(tensors: Sequence[te.Tensor], depends: dict[Any, bool]) -> None:
    """Add to `depends` each operation behind `tensors`: whether it needs one that has True."""
    known = functools.cache(predecessors)
    for operation in _in_order(tensors, depends, known):
        depends[operation] = any(depends[tensor.op] for tensor in known(operation))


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


def scan_op(
    name: str,
    tag: str,
    attrs: Any,
    inits: Sequence[te.Tensor],
    updates: Sequence[te.Tensor],
    states: Sequence[te.Tensor],
) -> Any:
    """Return a `te.ScanOp`. TVM's constructor fails on int64 extents, so it is given blanks."""
    for init, update, state in zip(inits, updates, states, strict=True):
        _check_state(name, init, update, state, (inits[0].shape[0], updates[0].shape[0]))
    blanks = [te.placeholder((1,))] * len(states)
    axis = tirx.IterVar((1, 1), "t", tirx.IterVar.Ordered)
    operation = _SCAN_OP(name, tag, attrs, axis, blanks, blanks, blanks, [])
    parts = {"init": inits, "update": updates, "state_placeholder": states}
    for field in te.ScanOp.__tvm_ffi_type_info__.fields:
        if field.name in parts:
            field.setter(operation, list(parts[field.name]))
    return operation


def _check_state(
    name: str, init: te.Tensor, update: te.Tensor, state: te.Tensor, rows: tuple[Any, Any]
) -> None:
    if not isinstance(state.op, te.PlaceholderOp) or not state.ndim:
        raise ArgumentTypeError(f"a state of {name} must be a te.placeholder, with time first")
    for role, tensor, first in (
        ("init", init, rows[0]),
        ("update", update, rows[1]),
        ("placeholder", state, rows[1]),
    ):
        shape = [first, *state.shape[1:]]
        if tensor.ndim != state.ndim or not all(map(_are_equal, tensor.shape, shape)):
            raise ArgumentError(
                f"the {role} of a state of {name} has shape {_shown(tensor.shape)}; "
                f"it must be {_shown(shape)}"
            )
        if str(tensor.dtype) != str(state.dtype):
            raise ArgumentTypeError(
                f"the {role} of a state of {name} has dtype {tensor.dtype}; it must be "
                f"{state.dtype}, as its placeholder has"
            )


def _are_equal(a: Any, b: Any) -> bool:
    return bool(sym.Analyzer().can_prove_equal(a.astype("int64"), b.astype("int64")))


def _shown(shape: Sequence[Any]) -> str:
    return f"({', '.join(str(getattr(n, 'value', getattr(n, 'name', n))) for n in shape)})"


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


def refuse_stages(chain: Any, most: int = MAX_STAGES) -> NoReturn:
    _never_free(chain)
    raise UnsupportedError(
        f"the declaration has over {most} stages, the most allowed; build it as several kernels"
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


def predecessors(operation: Any) -> list[te.Tensor]:
    if isinstance(operation, Copy):
        return list(operation.inputs.values())
    if isinstance(operation, te.PlaceholderOp):
        return []
    if isinstance(operation, te.ScanOp):
        return [*operation.init, *operation.update]
    if isinstance(operation, te.ExternOp):
        return list(operation.inputs)
    if not isinstance(operation, te.ComputeOp):
        raise UnsupportedError(
            f"stage {operation.name} is a {type(operation).__name__}; use te.compute"
        )
    first = operation.output(0)
    if steps := marks.mark_of(first, marks.STEPS_OF):
        return [steps[0]]
    custom = marks.mark_of(first, marks.CUSTOM_GRADIENT)
    return [
        *(marks.mark_of(first, marks.DERIVED_FROM) or ()),
        *(custom[0].inputs if custom else ()),
        *tensors_read(operation.name, list(operation.body)),
    ]
