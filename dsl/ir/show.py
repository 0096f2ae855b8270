"""Expressions as text, for messages and plans."""

from opkiln.dsl.ir.expr import Expr, terms
from opkiln.dsl.ir.ops import Op

_INFIX = {
    Op.ADD: "+",
    Op.SUB: "-",
    Op.MUL: "*",
    Op.PRODUCT: "*",
    Op.DIV: "/",
    Op.FLOORDIV: "//",
    Op.FLOORMOD: "%",
    Op.LT: "<",
    Op.LE: "<=",
    Op.EQ: "==",
    Op.AND: Op.AND,
    Op.OR: Op.OR,
}
_DEPTH = 8


def show(e: Expr, depth: int = _DEPTH) -> str:
    if e.op in (Op.CONST, Op.DIM):
        return str(e.data)
    if e.op in (Op.VAR, Op.SYMBOL):
        return e.data.name
    if depth == 0:
        return "..."
    if e.op is Op.SUM:
        return _show_sum(e, depth)
    if e.op in _INFIX:
        return f" {_INFIX[e.op]} ".join(_operand(arg, depth) for arg in e.args)
    if e.op is Op.NOT and e.args[0].op is Op.EQ0:
        return f"{show(e.args[0].args[0], depth - 1)} != 0"
    args = [show(arg, depth - 1) for arg in e.args]
    if e.op in (Op.GE0, Op.EQ0):
        return f"{args[0]} {'>=' if e.op is Op.GE0 else '=='} 0"
    if e.op is Op.LOAD:
        return f"{e.data.name}[{', '.join(args)}]"
    if e.op is Op.RESULT or (e.op is Op.CAST and e.dtype == "index"):
        return args[0]
    if e.op is Op.REDUCE:
        return f"reduce_{e.data.kind or 'custom'}({', '.join(args)})"
    name = e.dtype if e.op is Op.CAST else e.op
    return f"{name}({', '.join(args)})"


def _operand(e: Expr, depth: int) -> str:
    text = show(e, depth - 1)
    return f"({text})" if e.op in _INFIX or e.op is Op.SUM else text


def _show_sum(e: Expr, depth: int) -> str:
    coefficients, constant = terms(e)
    for quotient in (atom for atom in coefficients if atom.op is Op.FLOORDIV):
        dividend, divisor = quotient.args
        if divisor.op is Op.CONST and terms(e) == ({dividend: 1, quotient: -divisor.data}, 0):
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
