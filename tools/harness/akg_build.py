"""Building and launching, under AKG's names."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, ExecutionError
from opkiln.dsl.trace import name_of
from opkiln.schedules.choices import dump, parse
from opkiln.targets.cuda.device import on_device
from opkiln.tools.build import build
from opkiln.tools.harness.guards import launch
from opkiln.tools.kernel import Config, Kernel
from opkiln.tools.order import Order
from opkiln.tools.tuning.search import moved, single_moves

# AKG's names for targets that opkiln spells otherwise. Ascend scripts run on the CPU.
_TARGETS = {"cce": "llvm", "cpu": "llvm", "gpu": "cuda"}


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

    Of `attrs`, "target", "config", "tuning" and "kernel_name" are read. Its other keys, `log_cce`
    and `polyhedral` steer AKG's Ascend compiler, and have no effect.

    With `tuning`, it returns `(space, key)` in place of the kernel: the heuristic's config and
    those that differ from it in one setting, and a digest of what is built.
    """
    options = dict(attrs or {})
    groups, shapes, dtypes = _flatten(input_shapes, input_types)
    if not isinstance(op_attrs, list | tuple | Mapping | None):
        raise ArgumentTypeError(f"op_attrs is {op_attrs!r}; it must be a list or a dict")
    named = op_attrs if isinstance(op_attrs, Mapping) else {}
    positional = op_attrs if isinstance(op_attrs, list | tuple) else ()

    def declare(*tensors: te.Tensor) -> Any:
        rest = iter(tensors)
        inputs = [next(rest) if n is None else list(itertools.islice(rest, n)) for n in groups]
        return _tensors_of(op_func(*inputs, *positional, **named))

    declare.__name__ = name_of(op_func)
    target = options.get("target", "llvm")
    target = _TARGETS.get(target, target) if isinstance(target, str) else target
    if tuning or options.get("tuning"):
        return _space(Order.of(declare, shapes, dtypes, None, None, target, None))
    kernel = build(declare, shapes, dtypes, target=target, config=options.get("config"))
    stem = kernel_name or options.get("kernel_name") or declare.__name__
    if dump_ir:
        Path(f"{stem}.ir").write_text(kernel.source("tir"), encoding="utf-8")
    if dump_code:
        Path(f"{stem}.code").write_text(kernel.source(), encoding="utf-8")
    return kernel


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
    """
    if not isinstance(mod, Kernel):
        raise ArgumentTypeError(f"mod is {mod!r}; it must be what op_build returned")
    arrays = [np.asarray(arg) for arg in args]
    input_count, output_count = len(mod._inputs), len(mod._outputs)
    if len(arrays) != input_count + output_count:
        raise ArgumentError(
            f"args has {len(arrays)} arrays; it must have the kernel's {input_count} inputs "
            f"and then a buffer for each of its {output_count} outputs"
        )
    if not outputs or not all(-len(arrays) <= index < len(arrays) for index in outputs):
        raise ArgumentError(f"outputs is {outputs!r}; it must index the {len(arrays)} args")
    if tuning and repeat_time < 1:
        raise ArgumentError(f"repeat_time is {repeat_time!r}; it must be at least 1")
    inputs, buffers = arrays[:input_count], arrays[input_count:]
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
    chosen = tuple(after[index] for index in outputs)
    result = chosen[0] if len(chosen) == 1 else chosen
    return (result, {"run_time": launched.seconds}) if tuning else result


def _space(order: Order) -> tuple[list[Config], str]:
    request = order.request()
    program = request.schedule(None)
    moves = single_moves(parse(program.config), program.space)
    configs = [program.config, *(dump(moved({}, move)) for move in moves)]
    return list(map(Config, configs)), request.key


def _flatten(input_shapes: Any, input_types: Any) -> tuple[list[int | None], list[Any], list[Any]]:
    """For each argument the length of its list, or None; then all the shapes and dtypes."""
    if not isinstance(input_shapes, list | tuple):
        raise ArgumentTypeError(f"input_shapes is {input_shapes!r}; it must be a list of shapes")
    types = (
        input_types if isinstance(input_types, list | tuple) else [input_types] * len(input_shapes)
    )
    if len(types) != len(input_shapes):
        raise ArgumentError(
            f"input_types is {input_types!r}; it needs one entry for each of "
            f"{len(input_shapes)} input_shapes"
        )
    groups: list[int | None] = []
    shapes: list[Any] = []
    dtypes: list[Any] = []
    for shape, dtype in zip(input_shapes, types, strict=True):
        nested = isinstance(shape, list | tuple) and any(isinstance(s, list | tuple) for s in shape)
        members = list(shape) if nested else [shape]
        groups.append(len(members) if nested else None)
        shapes += members
        dtypes += dtype if isinstance(dtype, list | tuple) else [dtype] * len(members)
    return groups, shapes, dtypes


def _tensors_of(result: Any) -> Any:
    """An operator's result, less the dict of build options that AKG's operators add to it."""
    if not isinstance(result, list | tuple) or not result or not isinstance(result[-1], Mapping):
        return result
    return result[0] if len(result) == 2 else result[:-1]
