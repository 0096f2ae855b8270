"""Pieces of the C file of an exported library. They rely on `library.h`."""

from collections.abc import Mapping, Sequence

from opkiln.schedules.interface.formula import Formula

_OPERATORS = {"+": "add", "*": "mul", "//": "div", "%": "mod", ">=": "at_least", "==": "equal"}


def base(definitions: Mapping[str, object]) -> str:
    """Return `base.h`: all that a library's C file declares before it names a kernel."""
    lines = [f"#define OPKILN_{name} {value}\n" for name, value in definitions.items()]
    return "".join([*lines, '#include "runtime.h"\n'])


def explainer(name: str, messages: Mapping[int, str]) -> list[str]:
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


def product(factors: Sequence[Formula]) -> Formula:
    return ("*", factors[0], product(factors[1:])) if factors else 1


def array(items: Sequence[str]) -> str:
    return "{" + ",\n    ".join(items or ["0"]) + "}"


def _string(text: str) -> str:
    """A literal in which no character of `text` can be taken for code."""
    data = text.encode(errors="replace")
    is_plain = (byte == 32 or (byte < 128 and chr(byte).isalnum()) for byte in data)
    parts = (chr(b) if plain else f"\\{b:03o}" for b, plain in zip(data, is_plain, strict=True))
    return f'"{"".join(parts)}"'
