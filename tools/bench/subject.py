"""Build a row with opkiln: as it stands, and in the variants that give the other figures."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from opkiln import ops
from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.te.reader import read_graph
from opkiln.dsl.te.trace import Declaration, trace
from opkiln.tools.bench import (
    declarations,
    dense_declarations,
    precision_declarations,
    scan_declarations,
)
from opkiln.tools.bench.data import aligned_empty
from opkiln.tools.bench.peers import PEERS
from opkiln.tools.bench.rows import Row
from opkiln.tools.build import build
from opkiln.tools.gradients import value_and_grad
from opkiln.tools.jit.backward import floating_positions, with_heads
from opkiln.tools.op import op
from opkiln.tools.runtime.kernel import Kernel

GROWTH = 10


@dataclass(frozen=True)
class Built:
    call: Callable[[], Any]
    seconds: float
    kernel: Kernel | None = None  # if there is just one


def forward_of(row: Row, shapes: Sequence[Any] | None = None) -> Declaration:
    return trace(_operator(row), shapes or row.shapes, row.input_dtypes, row.attrs)


def step_of(row: Row) -> Callable[..., Any]:
    """Return the function of the inputs, and in training the heads, that the row times."""
    wrt = floating_positions(row.input_dtypes)
    return value_and_grad(_operator(row), wrt) if row.is_training else _operator(row)


def arguments_of(row: Row, shapes: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """Return the shapes and dtypes that `step_of(row)` takes, for inputs of `shapes`."""
    if row.is_training:
        return with_heads(forward_of(row, shapes), shapes)
    return list(shapes), row.input_dtypes


def array_bytes(row: Row) -> int:
    """Return the size of the step's inputs and outputs together."""
    forward = forward_of(row)
    tensors = [*forward.inputs, *forward.outputs]
    if row.is_training:  # each has a gradient or a head of its own size
        tensors += [tensor for tensor in tensors if str(tensor.dtype) in FLOATS]
    return sum(math.prod(map(int, t.shape)) * itemsize(str(t.dtype)) for t in tensors)


def operations(row: Row) -> int:
    """Count two operations for each term of a reduction, and as many for up to two gradients."""
    terms = row.terms or sum(
        volume([*stage.axes, *Reduction.of(stage.values[0]).axes])
        for stage in read_graph(forward_of(row)).stages
        if stage.values[0].op is Op.RESULT
    )
    # The gradient of a minimum or a maximum visits only the winners.
    passes = 1 + min(len(row.shapes), 2) if row.is_training and not row.kinks else 1
    return 2 * terms * passes


def prepare(row: Row, arrays: Sequence[np.ndarray], variant: str) -> Built:
    """Build a `variant`: "fixed", "batch", "image" or "length" (run-time axes), or "larger".

    A fixed training step goes through autograd. The others, and "fused", are one kernel.
    """
    if row.in_pytorch or (variant == "fixed" and uses_autograd(row)):
        return _in_pytorch(row, arrays, variant)
    shapes: list[list[Any]] = [list(shape) for shape in row.shapes]
    if variant in ("batch", "larger"):
        for position in row.batched:
            shapes[position][0] = "batch"
    if variant == "image":
        for axis in row.image_axes:
            shapes[0][axis] = f"axis{axis}"
    shapes, dtypes = arguments_of(row, shapes)
    if variant == "larger":
        arrays = [grown(a) if "batch" in s else a for a, s in zip(arrays, shapes, strict=True)]
        shapes = [list(array.shape) for array in arrays]
    constants = {position: arrays[position] for position in row.constants}
    start = time.perf_counter()
    kernel = build(step_of(row), shapes, dtypes, attrs=row.attrs, constants=constants)
    seconds = time.perf_counter() - start
    passed = [array for position, array in enumerate(arrays) if position not in constants]
    return Built(functools.partial(kernel, *passed), seconds, kernel)


def uses_autograd(row: Row) -> bool:
    return row.is_training and not PEERS["torch"].missing


def _in_pytorch(row: Row, arrays: Sequence[np.ndarray], variant: str) -> Built:
    """Return the row as a peer runs it. Its first call builds the forward and backward kernels."""
    from opkiln.tools.bench import torch_forms
    from opkiln.tools.runtime.torch_tensors import from_numpy

    dynamic = {
        position: ["length" if axis in axes else None for axis in range(len(row.shapes[position]))]
        for position, axes in row.lengths.items()
        if variant == "length"
    }
    forward = functools.partial(op(_operator(row), dynamic=dynamic), **row.attrs)
    call = torch_forms.step(forward, list(map(from_numpy, arrays)), len(row.shapes))
    # PyTorch imports SymPy in its first backward pass, whoever's that is.
    torch_forms.step(lambda x: -x, [from_numpy(np.ones(1, np.float32))] * 2, 1)()
    start = time.perf_counter()
    call()
    first = time.perf_counter()
    call()
    return Built(call, (first - start) - (time.perf_counter() - first))


def grown(array: np.ndarray) -> np.ndarray:
    """Return `array` repeated along its first axis."""
    larger = aligned_empty((GROWTH, *array.shape), array.dtype)
    larger[...] = array
    return larger.reshape(-1, *array.shape[1:])


def tiny_call() -> Callable[[], Any]:
    """Return a call that is nearly all overhead."""
    kernel = build(lambda a, b: te.compute(a.shape, lambda i: a[i] + b[i]), [(8,), (8,)])
    return functools.partial(kernel, np.ones(8, np.float32), np.ones(8, np.float32))


def _operator(row: Row) -> Callable[..., Any]:
    if row.in_pytorch:
        from opkiln.tools.bench import attention_forms

        return getattr(scan_declarations, row.op, None) or getattr(attention_forms, row.op)
    homes = (declarations, dense_declarations, precision_declarations, ops)
    return next(getattr(home, row.op) for home in homes if hasattr(home, row.op))
