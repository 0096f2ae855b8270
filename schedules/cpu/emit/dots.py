"""Words, and the instructions that add up the products of two words' elements in each lane."""

from tvm import tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import Expr, constant_of, node
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.cpu.emit.wrapping import wrapping
from opkiln.schedules.interface.instructions import Instruction
from opkiln.schedules.lowering.tir import Value

_LLVM_TYPES = {"float32": "float", "bfloat16": "bfloat"}


def folded(e: Expr) -> Expr | None:
    """Return `e` as one instruction, if it is the addition of a sum of DOTs."""
    if e.op in (Op.ADD, Op.ACCUMULATE):
        for total, term in (e.args, e.args[::-1]):
            if term.op is Op.DOT and constant_of(term.args[2]) == 0:
                return node(Op.DOT, e.dtype, (*term.args[:2], total), term.data)
    return None


def pack(scope: Scope, elements: list[Value]) -> Value:
    """Interleave `elements`. LLVM sees through that where they were loaded side by side."""
    lanes, count = tir.lanes_of(elements[0]), len(elements)
    picks = [place * lanes + lane for lane in range(lanes) for place in range(count)]
    mixed = tir.shuffle(list(map(scope.bind, elements)), picks)
    return tirx.reinterpret(tir.type_name("int32", lanes), mixed)


def dot(scope: Scope, row: Instruction, left: Value, right: Value, total: Value) -> Value:
    """Emit a DOT: by the instruction, or by its stand-in where it has no form for these lanes."""
    lanes, count = tir.lanes_of(total), 4 // itemsize(row.left)
    if row.intrinsic and lanes == row.columns:
        return call(scope, row, left, right, total)
    products = scope.bind(tirx.Mul(_widened(left, row.left), _widened(right, row.right)))
    for place in range(count):
        term = tir.shuffle([products], range(place, lanes * count, count))
        is_whole = row.total == "int32"
        total = wrapping(scope, Op.ADD, total, term, "int32") if is_whole else tirx.Add(total, term)
    return total


def _widened(words: Value, dtype: str) -> Value:
    """Return the elements of all the words, as int32 or float32."""
    count = tir.lanes_of(words) * 4 // itemsize(dtype)
    elements = tirx.reinterpret(tir.type_name(dtype, count), words)
    if dtype != "bfloat16":
        return tir.convert(elements, "int32")
    bits = tirx.LShift(tir.convert(elements, "uint32"), tir.number(16, "uint32", count))
    return tirx.reinterpret(tir.type_name("float32", count), bits)


def call(scope: Scope, row: Instruction, left: Value, right: Value, total: Value) -> Value:
    """Apply `row` to vectors of words. It goes through LLVM IR, as TVM has no type for bfloat."""
    lanes, name = tir.lanes_of(total), f"opkiln_{row.name}"

    def vector(dtype: str) -> str:
        element = _LLVM_TYPES.get(dtype, f"i{8 * itemsize(dtype)}")
        return f"<{4 * lanes // itemsize(dtype)} x {element}>"

    words, totals, operands = vector("int32"), vector(row.total), vector(row.left)
    factors, halves = f"{operands} %a, {operands} %b", vector("int16")
    if row.adds:
        body = f"%sum = call {totals} @{row.intrinsic}({totals} %total, {factors})"
    else:
        body = f"%terms = call {totals} @{row.intrinsic}({factors})"
        if row.widening:
            body = f"""%pairs = call {halves} @{row.intrinsic}({factors})
              %terms = call {totals} @{row.widening}({halves} %pairs, {halves} splat (i16 1))"""
        # The empty assembly keeps LLVM from regrouping several steps' additions, which spills.
        body += f"""
          %next = add {totals} %total, %terms
          %sum = call {totals} asm "", "=v,0"({totals} %next) nounwind memory(none)"""
    scope.shared.definitions[name] = f"""
        define linkonce_odr {totals} @{name}({words} %left, {words} %right, {totals} %total) {{
          %a = bitcast {words} %left to {operands}
          %b = bitcast {words} %right to {operands}
          {body}
          ret {totals} %sum
        }}"""
    return tirx.call_pure_extern(tir.type_name(row.total, lanes), name, left, right, total)
