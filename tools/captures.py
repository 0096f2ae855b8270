"""The variables that a function reads from outside itself, which its kernels have built in."""

import dis
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_UNBOUND = object()


class Captures:
    """Their values now, in a function and in the helpers that it calls."""

    def __init__(self, function: Any) -> None:
        self._values: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[FunctionType] = set()
        self._follow(function)

    def have_changed(self) -> bool:
        """Whether any has been assigned another value. A change inside an object is not seen."""
        for read, value in self._values:
            if (now := read()) is not value and not _is_same_literal(now, value):
                return True
        return False

    def _follow(self, function: Any, home: dict[str, Any] | None = None) -> None:
        """With a `home`, only that module's functions: a library's variables stay as they are."""
        while not isinstance(function, FunctionType):
            if isinstance(function, functools.partial):
                function = function.func
            elif callable(function) and "__wrapped__" in getattr(function, "__dict__", ()):
                if "_vjp" in vars(function):  # an op's gradient is part of its declaration
                    self._watch(functools.partial(vars(function).get, "_vjp"), None)
                function, home = function.__wrapped__, None
            else:
                return
        if function in self._seen or (home is not None and function.__globals__ is not home):
            return
        self._seen.add(function)
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if scope.get("__name__", "").startswith(("opkiln.", "tvm.")):
            for cell in cells.values():  # `grad` holds the user's function in one
                self._follow(_contents(cell))
            return
        uses = set(_uses(code))
        # What the function itself assigns, such as a count of its calls, would never settle.
        for name, cell in cells.items():
            if ("STORE_DEREF", name) not in uses:
                self._watch(functools.partial(_contents, cell), None)
        for operation, name in uses:
            if operation == "LOAD_GLOBAL" and name in scope and ("STORE_GLOBAL", name) not in uses:
                self._watch(functools.partial(scope.get, name, _UNBOUND), scope)

    def _watch(self, read: Callable[[], Any], home: dict[str, Any] | None) -> None:
        if not isinstance(value := read(), ModuleType):
            self._values.append((read, value))
            self._follow(value, home)


def _uses(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each operation on a name, in `code` and in the lambdas inside it."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _uses(instruction.argval)
        elif isinstance(instruction.argval, str):
            yield instruction.opname, instruction.argval


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _is_same_literal(a: Any, b: Any) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same_literal, a, b))
    # `==` would take 0.0 for -0.0.
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))
