"""Expressions as text, for messages and plans."""

from opkiln.dsl.ir.expr import Expr, terms

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "product": "*",
    "div": "/",
    "floordiv": "//",
    "floormod": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "and": "and",
    "or": "or",
}
_DEPTH = 8


def show(e: Expr, depth: int = _DEPTH) -> str:
    if e.op in ("const", "dim"):
        return str(e.data)
    if e.op in ("var", "symbol"):
        return e.data.name
    if depth == 0:
        return "..."
    if e.op == "sum":
        return _show_sum(e, depth)
    if e.op in _INFIX:
        return f" {_INFIX[e.op]} ".join(_operand(arg, depth) for arg in e.args)
    if e.op == "not" and e.args[0].op == "eq0":
        return f"{show(e.args[0].args[0], depth - 1)} != 0"
    args = [show(arg, depth - 1) for arg in e.args]
    if e.op in ("ge0", "eq0"):
        return f"{args[0]} {'>=' if e.op == 'ge0' else '=='} 0"
    if e.op == "load":
        return f"{e.data.name}[{', '.join(args)}]"
    if e.op == "result" or (e.op == "cast" and e.dtype == "index"):
        return args[0]
    name = {"cast": e.dtype, "reduce": f"reduce_{getattr(e.data, 'kind', '')}"}.get(e.op, e.op)
    return f"{name}({', '.join(args)})"


def _operand(e: Expr, depth: int) -> str:
    text = show(e, depth - 1)
    return f"({text})" if e.op in _INFIX or e.op == "sum" else text


def _show_sum(e: Expr, depth: int) -> str:
    coefficients, constant = terms(e)
    for quotient in (atom for atom in coefficients if atom.op == "floordiv"):
        dividend, divisor = quotient.args
        if divisor.op == "const" and terms(e) == ({dividend: 1, quotient: -divisor.data}, 0):
            return f"{_operand(dividend, depth)} % {divisor.data}"
    parts = [
        (c, _operand(atom, depth) if abs(c) == 1 else f"{abs(c)} * {_operand(atom, depth)}")
        for atom, c in coefficients.items()
    ]
    parts += [(constant, str(abs(constant)))] if constant else []
    text = " ".join(f"{'+' if sign > 0 else '-'} {part}" for sign, part in parts)
    return text[2:] if text[0] == "+" else f"-{text[2:]}"


def show_shape(shape: tuple[Expr, ...]) -> str:
    return f"({', '.join(map(show, shape))}{',' if len(shape) == 1 else ''})"
