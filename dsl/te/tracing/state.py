"""What is known about the declaration that is being traced on this thread."""

import dis
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from opkiln.dsl.te.tracing.guards import Guards
from opkiln.dsl.te.tracing.widening import Widenings


@dataclass
class Trace:
    guards: Guards | None  # None if an op is called on tensors that opkiln did not make
    has_float64: bool  # among the inputs
    widenings: Widenings = field(default_factory=Widenings)
    # By handle, each float32 expression made of Python's numbers and integers alone. If those
    # integers are sizes, it is the rounded form of the float64 expression beside it.
    numbers: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    # By handle, the symbols that were stored in a dict or a set, and those that were looked up.
    keys: dict[int, Any] = field(default_factory=dict)
    lookups: dict[int, tuple[Any, Exception]] = field(default_factory=dict)
    stages: int = 0  # how many have been made, used or not


TRACE = ContextVar[Trace | None]("trace", default=None)
# The user's function that is running. None while opkiln's own passes are.
DECLARING = ContextVar[Callable[..., Any] | None]("declaring", default=None)

_PLUMBING = ("opkiln.dsl.te.tracing.", "collections.abc")


def current() -> Trace:
    trace = TRACE.get()
    assert trace is not None
    return trace


def caller(*, through_tvm: bool = False) -> FrameType:
    """Return the frame whose Python operator is being carried out."""
    skipped = (*_PLUMBING, "tvm.") if through_tvm else _PLUMBING
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(skipped):
        frame = frame.f_back
    return frame


def instruction(frame: FrameType) -> str:
    """Return the name of the bytecode instruction that `frame` is carrying out."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def is_library(frame: FrameType) -> bool:
    """Return whether the code is TVM's or opkiln's, which expects `==` to test identity."""
    return frame.f_globals.get("__name__", "").startswith(("tvm.", "tvm_ffi.", "opkiln.dsl."))
