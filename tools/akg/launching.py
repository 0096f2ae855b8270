"""Build and launch kernels, under AKG's names."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from tvm import ir, te

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, ExecutionError
from opkiln.dsl.operators import arguments
from opkiln.dsl.te.trace import name_of
from opkiln.schedules.interface.choices import dump, parse
from opkiln.schedules.interface.program import Buffer
from opkiln.targets.cuda.device import on_device
from opkiln.tools.akg.shapes import Inputs
from opkiln.tools.build import build
from opkiln.tools.compile.request import Request
from opkiln.tools.measure.guard_zones import launch
from opkiln.tools.runtime.kernel import Config, Kernel
from opkiln.tools.tuning.search import moved, single_moves

# AKG's names for targets that opkiln spells otherwise. Ascend scripts run on the CPU.
_TARGETS = {"cce": "llvm", "cpu": "llvm", "gpu": "cuda"}
_LONGEST_NAME = 250  # a kernel's name also names files


class Module(Kernel):
    """A kernel that shows its source as AKG's modules do."""

    def __init__(self, kernel: Kernel) -> None:
        vars(self).update(vars(kernel))

    @property
    def imported_modules(self) -> list["Module"]:
        return [self]

    def get_source(self) -> str:
        return self.source()


def op_build(
    op_func: Callable[..., Any],
    input_shapes: Sequence[Any],
    input_types: Sequence[Any],
    op_attrs: Sequence[Any] | Mapping[str, Any] | None = None,
    kernel_name: str = "",
    attrs: Mapping[str, Any] | None = None,
    log_cce: bool = False,
    dump_ir: bool = False,
    dump_code: bool = False,
    polyhedral: bool = True,
    tuning: bool = False,
) -> Any:
    """Build `op_func(*placeholders, *op_attrs)`. A nested list of shapes gives a list of tensors.

    A `te.var` in a shape is a run-time dimension, which `op_attrs` may name too.

    Of `attrs`, "target", "config", "tuning" and "kernel_name" are read. Its other keys, `log_cce`
    and `polyhedral` steer AKG's Ascend compiler, and have no effect.

    With `tuning`, it returns `(space, key)` in place of the kernel: the heuristic's config and
    those that differ from it in one setting, and a digest of what is built.
    """
    options = dict(attrs or {})
    inputs = Inputs(input_shapes, input_types)
    shapes, dtypes = inputs.shapes, inputs.dtypes
    if not isinstance(op_attrs, list | tuple | Mapping | None):
        raise ArgumentTypeError(f"op_attrs is {op_attrs!r}; it must be a list or a dict")
    named = op_attrs if isinstance(op_attrs, Mapping) else {}
    positional = op_attrs if isinstance(op_attrs, list | tuple) else ()

    def declare(*tensors: te.Tensor) -> Any:
        values = {name: inputs.resolved(value, tensors) for name, value in named.items()}
        rest = inputs.resolved(list(positional), tensors)
        return _tensors_of(op_func(*inputs.arguments(tensors), *rest, **values))

    declare.__name__ = name_of(op_func)
    target = options.get("target", "llvm")
    target = _TARGETS.get(target, target) if isinstance(target, str) else target
    if tuning or options.get("tuning"):
        return _space(Request.of(declare, shapes, dtypes, None, None, target, None))
    kernel = build(declare, shapes, dtypes, target=target, config=options.get("config"))
    stem = kernel_name or options.get("kernel_name") or declare.__name__
    if dump_ir:
        Path(f"{stem}.ir").write_text(kernel.source("tir"), encoding="utf-8")
    if dump_code:
        Path(f"{stem}.code").write_text(kernel.source(), encoding="utf-8")
    return Module(kernel)


# In AKG this one also records the test's arguments.
op_build_test = op_build


def mod_launch(
    mod: Kernel,
    args: Sequence[Any],
    outputs: Sequence[int] = (-1,),
    tuning: bool = False,
    device_id: int = 0,
    expect: Any = None,
    repeat_time: int = 400,
) -> Any:
    """Run `mod` on `args`, its inputs and then its output buffers, and return `args[outputs]`.

    The kernel writes to fresh buffers full of NaN, between guard zones; `args` are not changed.
    With `tuning`, it runs `repeat_time` times, and `{"run_time": seconds}` is returned too.
    Integers may follow the buffers, where AKG wants run-time sizes; those of the arrays are used.
    """
    if not isinstance(mod, Kernel):
        raise ArgumentTypeError(f"mod is {mod!r}; it must be what op_build returned")
    input_count, output_count = len(mod._inputs), len(mod._outputs)
    arrays = [np.asarray(arg) for arg in args]
    sizes = list(args[input_count + output_count :])
    if all(isinstance(size, Integral) for size in sizes):
        del arrays[input_count + output_count :]
    if len(arrays) != input_count + output_count:
        raise ArgumentError(
            f"args has {len(arrays)} arrays; it must have the kernel's {input_count} inputs "
            f"and then a buffer for each of its {output_count} outputs"
        )
    if not outputs or not all(-len(args) <= index < len(args) for index in outputs):
        raise ArgumentError(f"outputs is {outputs!r}; it must index the {len(args)} args")
    if any(index % len(args) >= len(arrays) for index in outputs):
        raise ArgumentError(f"outputs is {outputs!r}, which names a size; it must name arrays")
    if tuning and repeat_time < 1:
        raise ArgumentError(f"repeat_time is {repeat_time!r}; it must be at least 1")
    inputs, buffers = list(map(_as_declared, arrays, mod._inputs)), arrays[input_count:]
    # AKG has no 0-d tensors, and gives a scalar the shape (1,).
    layouts = [
        (() if not output.shape and buffer.shape == (1,) else buffer.shape, buffer.dtype)
        for buffer, output in zip(buffers, mod._outputs, strict=True)
    ]
    with on_device(device_id):
        launched = launch(mod, inputs, layouts, repeat_time if tuning else 1)
    if launched.faults:
        raise ExecutionError("; ".join(launched.faults))
    after = inputs + [y.reshape(b.shape) for y, b in zip(launched.outputs, buffers, strict=True)]
    chosen = tuple(after[index % len(args)] for index in outputs)
    result = chosen[0] if len(chosen) == 1 else chosen
    return (result, {"run_time": launched.seconds}) if tuning else result


def gen_kernel_name(
    input_shapes: Sequence[Any],
    input_types: Sequence[Any],
    op_attrs: Sequence[Any] | None = None,
    kernel_name: str = "",
) -> str:
    """Return `kernel_name`, each input's dtype and shape, and `op_attrs`, joined by underscores."""
    inputs = Inputs(input_shapes, input_types)
    words = _words([kernel_name, *zip(inputs.dtypes, inputs.shapes, strict=True), op_attrs])
    return re.sub("[^0-9A-Za-z]+", "_", "_".join(words))[:_LONGEST_NAME]


def create_code(
    kernel_name: str, code_path: str | None = None, code: str = "", code_type: str = "cce"
) -> None:
    """Write `code` to `code_path`: a file with the suffix of `code_type`, or else a folder."""
    suffix = (
        ".cu" if arguments.choice("code_type", code_type, ("cce", "cuda")) == "cuda" else ".cce"
    )
    path = Path(code_path or ".")
    path = path if path.suffix.lower() == suffix else path / f"{kernel_name}{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(code, encoding="utf-8")


def product_is_mini() -> bool:
    """Return whether kernels run on Ascend's small chip, which they never do."""
    return False


def _space(request: Request) -> tuple[list[Config], str]:
    request.refuse_externs("be tuned")
    program = request.schedule(None)
    moves = single_moves(parse(program.config), program.space)
    configs = [program.config, *(dump(moved({}, move)) for move in moves)]
    return list(map(Config, configs)), request.key


def _as_declared(array: np.ndarray, buffer: Buffer) -> np.ndarray:
    """Return `array` in its declared shape: AKG's scripts split and merge axes freely."""
    sizes = [size for size in buffer.shape if isinstance(size, int)]
    is_regrouped = array.ndim != len(buffer.shape) == len(sizes) and array.size == math.prod(sizes)
    return array.reshape(sizes) if is_regrouped else array


def _words(value: Any) -> Iterator[str]:
    """Yield the numbers and names in nested lists. Other values, such as `attrs`, give none."""
    if isinstance(value, list | tuple):
        for part in value:
            yield from _words(part)
    elif isinstance(value, np.ndarray):
        yield from _words(value.shape)
    elif isinstance(value, Real | str) or ir.is_prim_expr(value):
        yield str(getattr(value, "name", value))


def _tensors_of(result: Any) -> Any:
    """Return an operator's result, less the dict of build options that AKG's operators add."""
    if not isinstance(result, list | tuple) or not result or not isinstance(result[-1], Mapping):
        return result
    return result[0] if len(result) == 2 else result[:-1]
