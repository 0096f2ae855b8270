"""The warning for an output that is float32 only because a half type met a Python float."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tvm import te, tirx

from opkiln.dsl.dtypes import HALVES
from opkiln.dsl.te.nodes import dtype_of, loaded_tensor, operands

_warned = weakref.WeakKeyDictionary[Any, set[str]]()  # the dtypes, for each function


class _Cause(NamedTuple):
    dtype: str
    function: Callable[..., Any] | None
    file: str
    line: int


class Widenings:
    """The operations in which TVM made a half type float32 unasked."""

    def __init__(self) -> None:
        # By handle. Holding the node keeps its handle from being used again.
        self._causes: dict[int, tuple[Any, _Cause | None]] = {}
        self._wanted: dict[int, Any] = {}

    def note(self, e: Any, dtype: str, function: Any, frame: FrameType | None) -> None:
        """Record a widening. `frame` is where a Python float caused it, if one did."""
        cause = frame and _Cause(dtype, function, frame.f_code.co_filename, frame.f_lineno)
        self._causes[e.__chandle__()] = e, cause

    def forget(self, e: Any) -> None:
        """Record that the declaration has asked for `e` in the dtype that it has."""
        self._wanted[e.__chandle__()] = e

    def warn(self, name: str, outputs: Sequence[te.Tensor]) -> None:
        for output in outputs if self._causes else ():
            if (cause := self._only_cause(output)) is None:
                continue
            warned: set[str] = set()
            with contextlib.suppress(TypeError):  # a callable that cannot be weakly held
                warned = _warned.setdefault(cause.function, warned)
            if cause.dtype not in warned:
                warned.add(cause.dtype)
                message = (
                    f"{name} returns float32, because a Python float widens {cause.dtype} here; "
                    f'end with .astype("{cause.dtype}") to keep the dtype, or begin with '
                    '.astype("float32") if that is meant'
                )
                warnings.warn_explicit(message, UserWarning, cause.file, cause.line)

    def _only_cause(self, output: te.Tensor) -> _Cause | None:
        """Return the Python float that made `output` float32, unless anything else would have."""
        found, seen, pending = None, {}, [output(*[0] * output.ndim)]
        while pending:
            e = pending.pop()
            if dtype_of(e) != "float32" or (handle := e.__chandle__()) in seen:
                continue
            seen[handle] = e
            if handle in self._wanted:
                return None
            if handle in self._causes:
                found = self._causes[handle][1] or found
                pending += [part for part in operands(e) if not _is_cast_of_half(part)]
            elif (tensor := loaded_tensor(e)) is not None and isinstance(tensor.op, te.ComputeOp):
                pending.append(tensor.op.body[tensor.value_index])
            elif tensor is not None or _is_cast_of_half(e):
                return None
            else:
                pending += operands(e)
        return found


def _is_cast_of_half(e: Any) -> bool:
    return isinstance(e, tirx.Cast) and dtype_of(e.value) in HALVES
