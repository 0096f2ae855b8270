"""Call a user's function on placeholders, to get the tensors that it declares."""

import contextlib
import inspect
import math
import numbers
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import SUPPORTED
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from opkiln.dsl.te.copies import Copy
from opkiln.dsl.te.declaration import Declaration
from opkiln.dsl.te.nodes import operations_in_order, reaches
from opkiln.dsl.te.tracing.guards import Guards
from opkiln.dsl.te.tracing.patches import notation, patched
from opkiln.dsl.te.tracing.state import DECLARING, TRACE, Trace, current, users_line

Shape: TypeAlias = tuple[int | str, ...]

MAX_RANK = 32
MAX_ELEMENTS = 2**59  # so that a size in bytes fits an int64
_REMARK = re.compile(r"\n# Metadata omitted.*? to show it\.")
_NO_MEMORY = "Cannot access data pointer"  # what PyTorch says to C++ that reads a deferred tensor
_MOST_ASSERTIONS = 32  # on run-time sizes, each of which takes a trace to find


def trace(
    fn: Callable[..., Any],
    shapes: Sequence[Sequence[int | str]],
    dtypes: Any = "float32",
    attrs: Mapping[str, Any] | None = None,
) -> Declaration:
    """Return what `fn(*tensors, **attrs)` declares for inputs of these shapes and dtypes."""
    if not callable(fn):
        raise ArgumentTypeError(f"fn is {fn!r}; it must be a function of te.Tensors")
    checked = check_shapes(shapes)
    names = _parameter_names(fn, len(checked), attrs := _check_attrs(attrs))
    dimensions = {
        extent: te.var(extent, "int64")
        for extent in dict.fromkeys(extent for shape in checked for extent in shape)
        if isinstance(extent, str)
    }
    inputs = tuple(
        te.placeholder(
            [dimensions[e] if isinstance(e, str) else tirx.const(e, "int64") for e in shape],
            dtype,
            name,
        )
        for shape, dtype, name in zip(
            checked, check_dtypes(dtypes, len(checked)), names, strict=True
        )
    )
    state, result = _call_guarded(fn, inputs, attrs, Guards(dimensions))
    outputs = as_outputs(fn, result)
    assert state.guards is not None
    # This also refuses what is too large, before it can be freed.
    constants = {}
    for operation in operations_in_order(outputs, aliases=state.aliases):
        if isinstance(operation, Copy):
            continue
        state.guards.guard_broadcast(operation)
        if constant := state.arrays.get(operation) or marks.constant_of(operation.output(0)):
            constants[constant.placeholder] = constant.values
    state.widenings.warn(name_of(fn), outputs)
    single, guards = isinstance(result, te.Tensor), tuple(state.guards.conditions)
    return Declaration(inputs, outputs, dimensions, single, guards, constants, state.aliases)


def _call_guarded(
    fn: Callable[..., Any], inputs: Sequence[te.Tensor], attrs: Mapping[str, Any], guards: Guards
) -> tuple[Trace, Any]:
    errors, defers = [], True
    for _ in range(_MOST_ASSERTIONS):
        try:
            with _tracing(inputs, guards, defers=defers) as state:
                result = call_declaring(fn, inputs, attrs)
        except Error as error:
            if defers and _NO_MEMORY in str(error):
                defers = False
                continue
            errors.append(error)
            if (other := guards.meeting_the_assertion(error)) is None:
                raise
            guards = other
            continue
        if guards.unanswered and guards.has_sizes:
            raise guards.unanswered  # it was caught, so a kernel for these very sizes may differ
        return state, result
    raise errors[0]


@contextlib.contextmanager
def _tracing(
    inputs: Sequence[Any], guards: Guards | None, *, defers: bool = False
) -> Iterator[Trace]:
    has_float64 = any(isinstance(t, te.Tensor) and str(t.dtype) == "float64" for t in inputs)
    outer = TRACE.set(state := Trace(guards, has_float64, [] if defers else None))
    try:
        with patched():
            yield state
    finally:
        TRACE.reset(outer)
        state.probe = None  # a frame, which would keep the user's locals alive
        # This also explains the KeyError of such a lookup.
        for handle in state.lookups.keys() - state.keys.keys():
            raise state.lookups[handle][1]


@contextlib.contextmanager
def declaring(fn: Callable[..., Any] | None) -> Iterator[None]:
    """Say whose code runs for a while: the user's function `fn`, or for None, opkiln's own."""
    outer = DECLARING.set(fn)
    try:
        yield
    finally:
        DECLARING.reset(outer)


def name_of(fn: Callable[..., Any]) -> str:
    """Return the name by which a message refers to `fn`."""
    return getattr(fn, "__name__", type(fn).__name__)


def call_declaring(fn: Callable[..., Any], args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """Call `fn(*args, **attrs)`, and turn whatever it raises into an opkiln error."""
    is_outermost = TRACE.get() is None
    try:
        with _tracing(args, None) if is_outermost else contextlib.nullcontext(), declaring(fn):
            return _call(fn, args, attrs)
    except (Error, MemoryError):
        raise
    except Exception as error:
        # TVM puts a C++ backtrace first and the cause last, with a remark after each tensor.
        cause = (_REMARK.sub("", str(error)).strip().splitlines() or [""])[-1]
        kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
        given = ", ".join(_describe(a) for a in args if isinstance(a, te.Tensor))
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise kind(
            f"{name_of(fn)}({given}) could not be declared: {type(error).__name__}: {cause} "
            f"({line})"
        ) from error


def _call(fn: Callable[..., Any], args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    overwrites = current().overwrites
    earlier, given = len(overwrites), _tensors_in([args, list(attrs.values())])
    before = [tensor.op.output(tensor.value_index) for tensor in given]
    result = fn(*args, **attrs)
    if isinstance(result, list | tuple) and not all(isinstance(y, te.Tensor) for y in result):
        result = tuple(map(as_tensor, result))
    result = as_tensor(result)
    while len(overwrites) > earlier:
        old, new, refusal = overwrites.pop()
        if reaches([*before, *_tensors_in(result)], old, new):
            raise UnsupportedError(refusal)
    return result


def _tensors_in(value: Any) -> list[te.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, te.Tensor) else []


def as_tensor(result: Any) -> Any:
    """Return a single element, such as `x[0]`, or a torch tensor, as a `te.Tensor`."""
    torch = sys.modules.get("torch")
    is_element = isinstance(result, te.TensorSlice) or ir.is_prim_expr(result)
    if is_element or (torch is not None and isinstance(result, torch.Tensor)):
        return notation("operands").plain(result)
    return result


def as_outputs(fn: Callable[..., Any], result: Any) -> tuple[te.Tensor, ...]:
    """Return what `fn` returned, as a tuple of tensors."""
    is_sequence = isinstance(result, Sequence) and not isinstance(result, te.Tensor | str)
    outputs = tuple(result) if is_sequence else (result,)
    if not outputs or not all(isinstance(output, te.Tensor) for output in outputs):
        raise ArgumentTypeError(
            f"{name_of(fn)} returned {result!r}; it must return a te.Tensor or a sequence of them"
        )
    for position, output in enumerate(outputs):
        if str(output.dtype) not in SUPPORTED:
            raise UnsupportedError(
                f"output {position} of {name_of(fn)} has dtype {output.dtype}; "
                f"allowed are {', '.join(SUPPORTED)}"
            )
    return outputs


def check_shapes(shapes: Any) -> tuple[Shape, ...]:
    """Validate `shapes`, and return them as tuples of plain ints and strings."""
    if not isinstance(shapes, list | tuple):
        raise ArgumentTypeError(
            f"shapes is {shapes!r}; it must be a list of one shape per input, such as [(2, 3)]"
        )
    return tuple(_check_shape(shape, f"shapes[{i}]") for i, shape in enumerate(shapes))


def check_dtypes(dtypes: Any, count: int) -> tuple[str, ...]:
    """Validate `dtypes`, and return a name for each of `count` inputs."""
    if not isinstance(dtypes, list | tuple):
        return (_check_dtype(dtypes, "dtypes"),) * count
    if len(dtypes) != count:
        raise ArgumentError(
            f"dtypes is {dtypes!r}; give one name, or one for each of {count} inputs"
        )
    return tuple(_check_dtype(dtype, f"dtypes[{i}]") for i, dtype in enumerate(dtypes))


def _check_shape(shape: Any, label: str) -> Shape:
    if not isinstance(shape, list | tuple):
        raise ArgumentTypeError(
            f"{label} is {shape!r}; each shape must be a tuple of extents, as in [(2, 3)]"
        )
    if len(shape) > MAX_RANK:
        raise ArgumentError(f"{label} has rank {len(shape)}; the largest allowed is {MAX_RANK}")
    allowed = "an extent is a whole number from 0, or the name of a run-time dimension"
    for extent in shape:
        if isinstance(extent, bool) or not isinstance(extent, numbers.Integral | str):
            raise ArgumentTypeError(f"{label} is {shape!r}, which holds {extent!r}; {allowed}")
        if extent == "" or (not isinstance(extent, str) and extent < 0):
            raise ArgumentError(f"{label} is {shape!r}, which holds {extent!r}; {allowed}")
    plain = tuple(extent if isinstance(extent, str) else int(extent) for extent in shape)
    if math.prod(extent or 1 for extent in plain if isinstance(extent, int)) > MAX_ELEMENTS:
        raise ArgumentError(f"{label} is {shape!r}; a tensor may have at most 2**59 elements")
    return plain


def _check_dtype(dtype: Any, label: str) -> str:
    is_numpy = isinstance(dtype, np.dtype) or (
        isinstance(dtype, type) and issubclass(dtype, np.generic)
    )
    name = np.dtype(dtype).name if is_numpy else str(dtype).removeprefix("torch.")
    if name not in SUPPORTED:
        raise ArgumentTypeError(f"{label} is {dtype!r}; allowed dtypes are {', '.join(SUPPORTED)}")
    return name


def _check_attrs(attrs: Any) -> Mapping[str, Any]:
    if attrs is None:
        return {}
    if not isinstance(attrs, Mapping) or not all(isinstance(name, str) for name in attrs):
        raise ArgumentTypeError(f"attrs is {attrs!r}; it must be a dict from names to values")
    return attrs


def _parameter_names(fn: Callable[..., Any], count: int, attrs: Mapping[str, Any]) -> list[str]:
    """Check that `count` inputs and `attrs` fit `fn`, and return a name for each input."""
    try:
        signature = inspect.signature(fn)
    except ValueError:  # a built-in that does not tell its signature
        return [f"input{position}" for position in range(count)]
    try:
        bound = signature.bind(*range(count), **attrs)
    except TypeError as error:
        parameters = ", ".join(signature.parameters)
        raise ArgumentTypeError(
            f"{name_of(fn)}({parameters}) cannot take {count} tensors "
            f"and the attributes {list(attrs)}: {error}"
        ) from None
    names = []
    for name, value in bound.arguments.items():
        is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}{i}" for i in range(len(value))] if is_variadic else [name]
    return names[:count]


def _describe(tensor: te.Tensor) -> str:
    extents = (str(getattr(e, "value", getattr(e, "name", e))) for e in tensor.shape)
    return f"{tensor.op.name}: {tensor.dtype}[{', '.join(extents)}]"
