"""New tensors, conversions, and what a tensor says about itself. A factory stores nothing."""

import math
import sys
from typing import Any

import numpy as np
from tvm import ir, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.joins import stack
from opkiln.dsl.notation.operands import constant, dtype_name, literal
from opkiln.dsl.notation.stages import cast, choose, common_dtype, dtype_of, stage, view
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.notation.views import checked_shape, expand
from opkiln.dsl.operators.sizes import Size, ceil_div, shape_of, show, wide

_CONVERSIONS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64"}
_CONVERSIONS |= {"int": "int32", "short": "int16", "char": "int8", "byte": "uint8"}
_CONVERSIONS |= {"bfloat16": "bfloat16", "bool": "bool"}


def _chosen(dtype: Any, natural: str = "float32") -> str:
    """Return the dtype that was asked for, or else `natural`, with PyTorch's default for floats."""
    if dtype is None and natural in FLOATS and (torch := sys.modules.get("torch")):
        dtype = torch.get_default_dtype()
    return natural if dtype is None else dtype_name(dtype)


@define("torch.full")
def full(size: Any, fill_value: Any, *, dtype: Any = None) -> te.Tensor:
    value = fill_value() if isinstance(fill_value, te.Tensor) else fill_value
    element = literal(value, _chosen(dtype, dtype_of(fill_value)))
    return stage("full", checked_shape(sizes.listed(size)), lambda *i: element)


@define("torch.full_like")
def full_like(x: te.Tensor, fill_value: Any, *, dtype: Any = None) -> te.Tensor:
    return new_full(x, shape_of(x), fill_value, dtype=dtype)


@define("Tensor.new_full")
def new_full(x: te.Tensor, size: Any, fill_value: Any, *, dtype: Any = None) -> te.Tensor:
    return full(size, fill_value, dtype=dtype_of(x) if dtype is None else dtype)


def _filled(name: str, value: float) -> None:
    @define(f"torch.{name}")
    def fresh(*given: Any, size: Any = None, dtype: Any = None) -> te.Tensor:
        return full(sizes.spread(given, size), value, dtype=dtype)

    @define(f"Tensor.new_{name}")
    def new(x: te.Tensor, *given: Any, size: Any = None, dtype: Any = None) -> te.Tensor:
        return new_full(x, sizes.spread(given, size), value, dtype=dtype)

    define(f"torch.{name}_like")(lambda x, *, dtype=None: full_like(x, value, dtype=dtype))


_filled("zeros", 0.0)
_filled("ones", 1.0)
_filled("empty", 0.0)
define("fill")(lambda x, value: full_like(x, value))
define("Tensor.zero")(lambda x: full_like(x, 0))
define("Tensor.copy")(lambda x, src: expand(cast(src, dtype_of(x)), shape_of(x)))


@define("torch.arange")
def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> te.Tensor:
    start, end = (0, start) if end is None else (start, end)
    if any(isinstance(bound, te.Tensor) for bound in (start, end, step)):
        refuse("a range with bounds from data", "add the start to torch.arange(length)")
    if (step := sizes.fixed(step) if not isinstance(step, float) else step) == 0:
        raise ArgumentError("step is 0; it must be positive or negative")
    natural = common_dtype(start, end, step)
    start, end, step = (int(v) if _is_whole(v) else v for v in (start, end, step))
    if is_whole := common_dtype(start, end, step) not in FLOATS:
        count = ceil_div(end - start, step) if step > 0 else ceil_div(start - end, -step)
    else:
        start, end = (v if isinstance(v, float) else sizes.fixed(v) for v in (start, end))
        count = math.ceil((end - start) / step)
    sizes.require(count >= 0, f"a step of {step} must lead from {show(start)} to {show(end)}")

    def element(i: Any) -> Any:
        if not is_whole:
            i = literal(i, "float64")
            return literal(i * literal(step, "float64") + literal(start, "float64"), chosen)
        return literal(i * step + start, chosen)

    chosen = _chosen(dtype, natural)
    return stage("arange", (count,), element)


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


@define("torch.linspace")
def linspace(start: Any, end: Any, steps: Size, *, dtype: Any = None) -> te.Tensor:
    first, last = (literal(v() if isinstance(v, te.Tensor) else v, "float64") for v in (start, end))
    if _chosen(dtype) not in FLOATS:
        refuse("an integer dtype", "use torch.arange")

    def element(i: Any) -> Any:
        share = literal(i, "float64") / literal(te.max(wide(steps) - 1, 1), "float64")
        return literal(first * (1 - share) + last * share, _chosen(dtype))

    return stage("linspace", checked_shape((steps,)), element)


@define("torch.eye")
def eye(n: Size, m: Size = None, *, dtype: Any = None) -> te.Tensor:
    one, shape = literal(1, _chosen(dtype)), checked_shape((n, n if m is None else m))
    return stage("eye", shape, lambda i, j: choose(i.equal(j), one, 0))


@define("torch.as_tensor")
def as_tensor(data: Any, dtype: Any = None) -> te.Tensor:
    if isinstance(data, te.Tensor):
        return to(data, dtype=dtype)
    if not isinstance(data, tuple):
        return full((), data, dtype=dtype)
    if not _are_numbers(data):
        return stack(tuple(as_tensor(part, dtype) for part in data))
    values = np.array(data)
    return cast(
        constant(values), _chosen(dtype, "float32" if values.dtype == float else str(values.dtype))
    )


def _are_numbers(data: Any) -> bool:
    return (
        all(map(_are_numbers, data))
        if isinstance(data, tuple)
        else type(data) in (int, float, bool)
    )


@define("torch.tensor torch.scalar_tensor")
def tensor(data: Any, *, dtype: Any = None) -> te.Tensor:
    made = as_tensor(data, dtype)
    return made if _are_numbers(data) else clone(marks.stop_gradient(made))


@define("Tensor.new_tensor")
def new_tensor(x: te.Tensor, data: Any, *, dtype: Any = None) -> te.Tensor:
    return tensor(data, dtype=dtype_of(x) if dtype is None else dtype)


@define("Tensor.to")
def to(x: Any, *targets: Any, dtype: Any = None, copy: bool = False) -> Any:
    for target in targets:
        is_device = type(target).__name__ == "device" or str(target).startswith(("cpu", "cuda"))
        if isinstance(target, te.Tensor):
            dtype = dtype_of(target)
        elif not is_device and not isinstance(target, bool | None):
            dtype = target
    converted = cast(x, dtype and dtype_name(dtype))
    return converted if converted is not x else clone(x) if copy else contiguous(x)


def _conversion(name: str, dtype: str) -> None:
    define(f"Tensor.{name}")(lambda x: to(x, dtype))


for _name, _dtype in _CONVERSIONS.items():
    _conversion(_name, _dtype)
define("Tensor.type")(lambda x, dtype: to(x, dtype))
define("Tensor.type_as")(lambda x, other: to(x, other))


@define("Tensor.contiguous Tensor.cpu")
def contiguous(x: Any) -> Any:
    return view(x.op.name, x, shape_of(x), lambda *i: i) if isinstance(x, te.Tensor) else x


@define("clone")
def clone(x: te.Tensor) -> te.Tensor:
    return stage(x.op.name, shape_of(x), x)


@define("detach Tensor.data")
def detach(x: te.Tensor) -> te.Tensor:
    return stage(x.op.name, shape_of(x), x, marks.STOP_GRADIENT, marks.VIEW)


@define("Tensor.size")
def size_of(x: te.Tensor, dim: int | None = None) -> Any:
    return x.shape if dim is None else x.shape[sizes.axis_of(dim, x.ndim)]


@define("Tensor.device")
def device(x: te.Tensor) -> Any:
    """Return where the declaration's own torch tensors are to be made, whatever the target."""
    return torch.device("cpu") if (torch := sys.modules.get("torch")) else "cpu"


define("Tensor.dim Tensor.ndimension")(lambda x: x.ndim)
define("numel Tensor.nelement")(lambda x: tirx.convert(wide(sizes.count(shape_of(x)))))
define("Tensor.element_size")(lambda x: itemsize(dtype_of(x)))
define("torch.result_type")(lambda tensor, other: ir.PrimType(common_dtype(tensor, other)))
define("is_floating_point")(lambda x: dtype_of(x) in FLOATS)
define("is_complex Tensor.is_cuda Tensor.is_nested")(lambda x: False)
define("Tensor.is_contiguous")(lambda x: True)
