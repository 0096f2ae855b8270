"""What the importers share: a model's nodes as one declaration, and one error for all that fail."""

import contextlib
import functools
import inspect
import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.notation import call, sizes
from opkiln.dsl.notation.operands import dtype_name
from opkiln.dsl.notation.stages import stage
from opkiln.dsl.operators.sizes import shape_of, wide
from opkiln.dsl.process import BUILDING, room_to_recurse
from opkiln.dsl.te.trace import Shape
from opkiln.dsl.te.tracing.state import current
from opkiln.dsl.te.tracing.templates import traced_once
from opkiln.tools.compile.request import Request

_LONGEST_NAME = 200
_WEIGHT_GROWTH = 0.12  # with code and padding, a library is within 1.15 times its weights


class Input(NamedTuple):
    name: str
    shape: Shape
    dtype: str


def shown(name: Any) -> str:
    """Return a name from a model as one short line, since it goes into plans and messages."""
    text = name.decode(errors="replace") if isinstance(name, bytes) else name
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_LONGEST_NAME])


def constant(values: np.ndarray) -> te.Tensor:
    """Return a tensor of `values`, which are not copied. A single number becomes a literal.

    Arrays with the same memory, even transposed, become one constant.
    """
    dtype = dtype_name(values.dtype.name)
    if not values.flags.c_contiguous and values.T.flags.c_contiguous:
        order = list(range(values.ndim))[::-1]
        return traced_once(call, ["permute", constant(values.T), order], {})
    if values.size > 1 or dtype == "uint64":
        known, key = current().constants, (values.shape, dtype, values.strides, values.ctypes.data)
        if key not in known:
            # A mark would tie the stage to these values, and then no other could be a copy of it.
            given = te.placeholder(_extents(values.shape), dtype, "constant")
            current().arrays[given.op] = marks.Constant(given, values)
            known[key] = traced_once(_held, [given], {})
        return known[key]
    number = values.astype(float if dtype in FLOATS else dtype).item() if values.size else 0
    return traced_once(call, ["torch.full", values.shape, number], {"dtype": dtype})


@functools.lru_cache(256)
def _extents(shape: tuple[int, ...]) -> Any:
    return tvm_ffi.Array(map(wide, shape))


def _held(given: te.Tensor) -> te.Tensor:
    return stage("constant", shape_of(given), given, marks.IN_RANGE)


class Nodes:
    """The nodes of a model that is being declared: what they ask of sizes, and which fail."""

    def __init__(self) -> None:
        self.failures: dict[str, list[str]] = {}  # the nodes, by the cause
        self._conditions: dict[Any, tuple[Any, str]] = {}

    @contextlib.contextmanager
    def declaring(self, name: str, kind: str) -> Iterator[None]:
        """Give a node's name to the stages of a block, and keep its error for `finished`."""
        trace, known = current(), len(self._conditions)
        outer, trace.node = trace.node, shown(name)
        pending = sizes.PENDING.set(self._conditions)
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
            self.refuse(name, kind, cause)
        finally:
            sizes.PENDING.reset(pending)
            trace.node = outer
        for key, (condition, message) in list(self._conditions.items())[known:]:
            self._conditions[key] = condition, f"{shown(name)}: {message}"

    def refuse(self, name: str, kind: str, cause: str) -> None:
        self.failures.setdefault(f"{shown(kind)}: {cause}", []).append(shown(name))

    def finished(self, model: str, outputs: Callable[[], Sequence[te.Tensor]]) -> Any:
        """Return the outputs with the nodes' conditions on them, or raise if any node failed."""
        if self.failures:
            count = sum(map(len, self.failures.values()))
            lines = (f"\n  {cause} (at {', '.join(at)})" for cause, at in self.failures.items())
            raise UnsupportedError(
                f"{model} cannot be imported, because of {count} node{'s' * (count > 1)}:"
                + "".join(lines)
            )
        with self.declaring("the outputs", "outputs"):
            results = list(outputs())
        if self.failures:
            return self.finished(model, outputs)
        for condition, message in self._conditions.values():
            results[0] = marks.require(results[0], condition, message)
        return tuple(results) if results[1:] else results[0]


def request_for(
    name: str, inputs: Sequence[Input], declare: Callable[..., Any], target: Any, policy: Any
) -> Request:
    """Return the request to build `declare(*inputs)`, whose parameters get the inputs' names."""
    names: dict[str, None] = {}
    for given in inputs:
        word = re.sub(r"\W", "_", shown(given.name), flags=re.ASCII)
        word = word if word.isidentifier() and not keyword.iskeyword(word) else f"input_{word}"
        while word in names:
            word += "_"
        names[word] = None

    def model(*tensors: te.Tensor) -> Any:
        return declare(*tensors)

    parameters = [inspect.Parameter(word, inspect.Parameter.POSITIONAL_ONLY) for word in names]
    vars(model)["__signature__"], model.__name__ = inspect.Signature(parameters), name
    shapes, dtypes = [x.shape for x in inputs], [x.dtype for x in inputs]
    with BUILDING, room_to_recurse():
        request = Request.of(model, shapes, dtypes, None, None, target, policy)
    growth = _WEIGHT_GROWTH if policy is None else None
    return replace(request, limits=replace(request.limits, weight_growth=growth))


def with_batch_norm(
    weight: np.ndarray, bias: Any, statistics: Sequence[Any], epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and bias of a convolution that has taken in the normalisation after it.

    `statistics` are its scale, shift, mean and variance.
    """
    scale, shift, mean, variance = (np.asarray(v, np.float64) for v in statistics)
    factor = scale / np.sqrt(variance + epsilon)
    shift = shift + factor * ((0 if bias is None else bias.astype(np.float64)) - mean)
    scaled = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
    return scaled.astype(weight.dtype), shift.astype(weight.dtype)
