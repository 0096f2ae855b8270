"""What is known about the declaration that is being traced on this thread."""

import dis
import sys
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from opkiln.dsl.te.copies import Aliases
from opkiln.dsl.te.tracing.guards import Guards
from opkiln.dsl.te.tracing.widening import Widenings


class Overwrite(NamedTuple):
    """An in-place method. Nothing may need the operation `old` except through `new`."""

    old: Any
    new: Any
    refusal: str


@dataclass
class Trace:
    guards: Guards | None  # None if an op is called on tensors that opkiln did not make
    has_float64: bool  # among the inputs
    # Weak references to the torch tensors that have no values yet. None if all are to be computed.
    deferred: list[Any] | None = None
    widenings: Widenings = field(default_factory=Widenings)
    # By handle, each float32 expression made of Python's numbers and integers alone. If those
    # integers are sizes, it is the rounded form of the float64 expression beside it.
    numbers: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    # By handle, the symbols that were stored in a dict or a set, and those that were looked up.
    keys: dict[int, Any] = field(default_factory=dict)
    lookups: dict[int, tuple[Any, Exception]] = field(default_factory=dict)
    node: str = ""  # of a model that is being imported; its stages take this name
    stages: int = 0  # how many have been made, used or not
    loose_reductions: int = 0  # how many have been made that are not the whole of a stage
    # By handle, each tensor such as `x[0]`, with the slice of `te` that it stands for.
    rows: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    constants: dict[Any, Any] = field(default_factory=dict)  # by their contents
    arrays: dict[Any, Any] = field(default_factory=dict)  # by the placeholder's operation
    templates: dict[Any, Any] = field(default_factory=dict)  # by function and arguments
    is_in_template: bool = False
    aliases: Aliases = field(default_factory=dict)
    types: dict[Any, Any] = field(default_factory=dict)  # of the aliases
    # By id, each torch tensor that the declaration has made: a weak reference, and how.
    recipes: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    overwrites: list[Overwrite] = field(default_factory=list)
    # The frame and the instruction that last asked for `__index__`, and what was unanswered before.
    probe: tuple[FrameType, int, Any] | None = None


TRACE = ContextVar[Trace | None]("trace", default=None)
# The user's function that is running. None while opkiln's own passes are.
DECLARING = ContextVar[Callable[..., Any] | None]("declaring", default=None)

_PLUMBING = ("opkiln.dsl.te.tracing.", "opkiln.dsl.notation.methods", "collections.abc")
_NOT_THE_USERS = ("tvm", "tvm_ffi", "torch", "numpy", "opkiln", "contextlib", "functools")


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


def users_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """Return the file and line of the user's first frame in `frames`, or else on the stack."""
    for frame, line in traceback.walk_stack(None) if frames is None else frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS:
            return f"{frame.f_code.co_filename}, line {line}"
    return "in a library"


def instruction(frame: FrameType, back: int = 0) -> str:
    """Return the name of the bytecode instruction that `frame` is at, or of one before it."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti - 2 * back]]


def is_library(frame: FrameType) -> bool:
    """Return whether the code is TVM's or opkiln's, which expects `==` to test identity."""
    return frame.f_globals.get("__name__", "").startswith(("tvm.", "tvm_ffi.", "opkiln.dsl."))
