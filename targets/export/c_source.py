"""Pieces of the C file of an exported library. They rely on `library.h`."""

from collections.abc import Mapping, Sequence
from typing import Any

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.te.trace import MAX_ELEMENTS
from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.program import Interface
from opkiln.targets.export.codes import FIRST_REQUIREMENT, Code
from opkiln.targets.export.header import prototype

_OPERATORS = {"+": "add", "*": "mul", "//": "div", "%": "mod", ">=": "at_least", "==": "equal"}


def base(**definitions: Any) -> str:
    """Return `base.h`: all that a library's C file declares before it names a kernel."""
    shared = {"MAX_ELEMENTS": MAX_ELEMENTS, **{code.name: code.value for code in Code}}
    lines = [f"#define OPKILN_{name} {value}\n" for name, value in (shared | definitions).items()]
    return "".join([*lines, '#include "runtime.h"\n'])


def refuse(condition: str, code: str | int) -> str:
    return f"  if ({condition}) return {code};"


def size_names(interface: Interface) -> dict[str, str]:
    """Return the C parameter of each run-time dimension."""
    return {dimension: f"size{i}" for i, dimension in enumerate(interface.dimensions)}


def checked_opening(
    name: str, interface: Interface, passed: Sequence[int], stream: str | None = None
) -> list[str]:
    """Return the first line of a kernel's function, and then the checks of its arguments.

    The buffer at each position `i` of `passed` is the parameter `array{i}`.
    """
    arrays, sizes = {f"array{i}": interface.buffers[i] for i in passed}, size_names(interface)
    arguments = [
        f"{{{parameter}, {expression(_product(a.shape), sizes)}, {itemsize(a.dtype)}}}"
        for parameter, a in arrays.items()
    ]
    extents = [e for a in arrays.values() for e in a.shape if not isinstance(e, int)]
    inputs = sum(a.role == "input" for a in arrays.values())
    signature = prototype(name, list(arrays.values()), [*arrays, *sizes.values()], stream)
    return [
        f"OPKILN_PUBLIC {signature} {{",
        *(refuse(f"{size} < 0", "OPKILN_BAD_DIMENSION") for size in sizes.values()),
        *(
            refuse(f"!{expression(requirement.holds, sizes)}", code)
            for code, requirement in enumerate(interface.requirements, FIRST_REQUIREMENT)
        ),
        *dict.fromkeys(
            refuse(f"{expression(extent, sizes)} < 0", "OPKILN_BAD_DIMENSION") for extent in extents
        ),
        f"  struct opkiln_argument arguments[] = {array(arguments)};",
        f"  int code = opkiln_check_arguments(arguments, {len(arrays)}, {inputs});",
        refuse("code", "code"),
    ]


def error_function(name: str, messages: Mapping[int, str]) -> list[str]:
    return [
        f"OPKILN_PUBLIC const char *{name}_error(int code) {{",
        "  switch (code) {",
        *(f"    case {int(code)}: return {_string(text)};" for code, text in messages.items()),
        '    default: return "unknown code";',
        "  }",
        "}",
    ]


def expression(formula: Formula, names: Mapping[str, str]) -> str:
    if isinstance(formula, str):
        return names[formula]
    if isinstance(formula, int):
        return f"INT64_C({max(1 - 2**63, min(int(formula), 2**63 - 1))})"
    operator, operands = formula[0], formula[1:]
    arguments = ", ".join(expression(operand, names) for operand in operands)
    return f"opkiln_{_OPERATORS.get(operator, operator)}({arguments})"


def _product(factors: Sequence[Formula]) -> Formula:
    return ("*", factors[0], _product(factors[1:])) if factors else 1


def array(items: Sequence[str]) -> str:
    return "{" + ",\n    ".join(items or ["0"]) + "}"


def _string(text: str) -> str:
    """Return a literal in which no character of `text` can be taken for code."""
    data = text.encode(errors="replace")
    is_plain = (byte == 32 or (byte < 128 and chr(byte).isalnum()) for byte in data)
    parts = (chr(b) if plain else f"\\{b:03o}" for b, plain in zip(data, is_plain, strict=True))
    return f'"{"".join(parts)}"'
