"""Translate a small subset of Python to LLVM IR, so that the thread pool needs no C compiler.

Every value is a signed 64-bit word, which may hold an address. `p[i]` is the word `i` words after
`p`, and `p.field` is a field of whichever `ctypes.Structure` in the module has that name. A global
is an integer, a `Static`, a primitive or a function, and `C.name(...)` calls a C function. The
statements are assignment, `if`, `while`, `for` over `range(stop)`, and `return`; others raise.
"""

import ast
import ctypes
import inspect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

Word = Any
C: Any = object()
C_INT = 0xFFFFFFFF  # the bits of a word that hold an int of C


@dataclass(frozen=True)
class Static:
    """The address of so many words, which start as zeros on a cache line of their own."""

    words: int


_BUILTINS = {
    "min": "call i64 @llvm.smin.i64(i64 {0}, i64 {1})",
    "max": "call i64 @llvm.smax.i64(i64 {0}, i64 {1})",
}
_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "udiv",  # nothing negative is divided
    ast.Mod: "urem",
    ast.BitAnd: "and",
    ast.RShift: "ashr",
}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.GtE: "sge"}

# Each atomic operation is sequentially consistent, takes the word that it works on as `p.field` or
# `p[i]`, and returns what that word held before.
atomic_load: Any = "load atomic i64, ptr {0} seq_cst, align 8"
atomic_add: Any = "atomicrmw add ptr {0}, i64 {1} seq_cst"
atomic_swap: Any = "atomicrmw xchg ptr {0}, i64 {1} seq_cst"
atomic_swap_if: Any = "cmpxchg ptr {0}, i64 {1}, i64 {2} seq_cst seq_cst"
# Returns the address of so many words, on a cache line of their own, until the function returns.
stack: Any = "alloca i64, i64 {0}, align 64"


def assembly(*, x86_64: str, aarch64: str) -> Any:
    """Return a primitive that runs these instructions on a word, `$0`. Arm's may change x9."""
    call = 'call i64 asm sideeffect "%s", "=r,0,~{{memory}},~{{%s}}"(i64 {0})'
    return {"x86_64": call % (x86_64, "flags"), "aarch64": call % (aarch64, "x9")}


def record(fields: str) -> type[ctypes.Structure]:
    """Return a structure that has a word for each name in `fields`."""
    layout = [(name, ctypes.c_int64) for name in fields.split()]
    return type("Record", (ctypes.Structure,), {"_fields_": layout})


def translate(module: ModuleType, entries: Iterable[str], architecture: str) -> str:
    """Return the IR of `entries`, each visible as `opkiln_NAME`, and of all that they use."""
    scope, visible = vars(module), set(entries)
    bodies = {getattr(n, "name", ""): n for n in ast.parse(inspect.getsource(module)).body}
    records = [r for r in scope.values() if type(r) is type(ctypes.Structure)]
    offsets = {field[0]: getattr(r, field[0]).offset for r in records for field in r._fields_}
    assert len(offsets) == sum(len(r._fields_) for r in records), "two records share a field's name"
    # Optimising would save a step nanoseconds, and cost every process twenty milliseconds.
    parts, used = ["attributes #0 = { nounwind noinline optnone }"], sorted(visible)
    for name in used:  # which grows on the way
        if name.startswith("@"):
            parts.append(f"declare void {name}()")
        elif isinstance(value := scope[name], Static):
            words = f"[{value.words} x i64] zeroinitializer, align 64"
            parts.append(f"@opkiln_{name} = internal global {words}")
        else:
            function = _Function(scope, offsets, architecture)
            parts.append(function.define(bodies[name], "hidden" if name in visible else "internal"))
            used += [other for other in function.used if other not in used]
    return "\n".join(parts) + "\n"


class _Function:
    """The IR of one function. Each variable has a stack slot, so no block needs a phi."""

    def __init__(self, scope: dict[str, Any], offsets: dict[str, int], architecture: str) -> None:
        self.used: dict[str, None] = {}  # globals, and C functions as "@name"
        self._scope, self._offsets, self._architecture = scope, offsets, architecture
        self._variables: dict[str, None] = {}
        self._lines: list[str] = []
        self._labels = (f"block.{number}" for number in itertools.count())

    def define(self, function: Any, linkage: str) -> str:
        names = [argument.arg for argument in function.args.args]
        for name in names:
            self._store(ast.Name(name), f"%{name}.given")
        self._block(function.body[1:] if ast.get_docstring(function, False) else function.body)
        parameters = ", ".join(f"i64 %{name}.given" for name in names)
        head = f"define {linkage} i64 @opkiln_{function.name}({parameters}) #0 {{"
        slots = [f"%{name} = alloca i64" for name in self._variables]
        return "\n".join([head, *slots, *self._lines, "ret i64 0", "}"])

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Expr(value):
                    self._value(value)
                case ast.Assign(targets, value):
                    result = self._value(value)
                    for target in targets:
                        self._store(target, result)
                case ast.AugAssign(target, operator, value):
                    self._store(target, self._value(ast.BinOp(target, operator, value)))
                case ast.Return(value):
                    result = self._value(value) if value else "0"
                    self._lines += [f"ret i64 {result}", f"{next(self._labels)}:"]
                case ast.If(test, body, otherwise):
                    yes, no, end = itertools.islice(self._labels, 3)
                    self._branch(test, yes, no, then=yes)
                    self._block(body)
                    self._lines += [f"br label %{end}", f"{no}:"]
                    self._block(otherwise)
                    self._lines += [f"br label %{end}", f"{end}:"]
                case ast.While(test, body, []):
                    top, yes, end = itertools.islice(self._labels, 3)
                    self._lines += [f"br label %{top}", f"{top}:"]
                    self._branch(test, yes, end, then=yes)
                    self._block(body)
                    self._lines += [f"br label %{top}", f"{end}:"]
                case ast.For(ast.Name() as i, ast.Call(ast.Name("range"), [stop]), body, []):
                    self._store(i, "0")
                    body = [*body, ast.AugAssign(i, ast.Add(), ast.Constant(1))]
                    self._block([ast.While(ast.Compare(i, [ast.Lt()], [stop]), body, [])])
                case _:
                    raise SyntaxError(f"cannot translate {ast.unparse(statement)}")

    def _branch(self, test: ast.expr, yes: str, no: str, then: str) -> None:
        """Jump to `yes` or `no` by the truth of `test`, and begin the block `then`."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                self._branch(operand, no, yes, then)
            case ast.BoolOp(operator, [first, second]):
                rest = next(self._labels)
                targets = (rest, no) if isinstance(operator, ast.And) else (yes, rest)
                self._branch(first, *targets, then=rest)
                self._branch(second, yes, no, then)
            case ast.Compare(a, [operator], [b]):
                operands = f"{self._value(a)}, {self._value(b)}"
                holds = self._emit(f"icmp {_COMPARISONS[type(operator)]} i64 {operands}")
                self._lines += [f"br i1 {holds}, label %{yes}, label %{no}", f"{then}:"]
            case _:
                self._branch(ast.Compare(test, [ast.NotEq()], [ast.Constant(0)]), yes, no, then)

    def _value(self, e: ast.expr) -> str:
        match e:
            case ast.Constant(int(number)):
                return str(int(number))
            case ast.UnaryOp(ast.USub(), operand):
                return self._emit(f"sub i64 0, {self._value(operand)}")
            case ast.BinOp(a, operator, b):
                operands = f"{self._value(a)}, {self._value(b)}"
                return self._emit(f"{_ARITHMETIC[type(operator)]} i64 {operands}")
            case ast.Name(name) if name not in self._variables:
                if isinstance(self._scope[name], int):
                    return str(self._scope[name])
                return self._emit(f"ptrtoint ptr {self._pointer(e)} to i64")
            case ast.Call(ast.Name(name), arguments, []) if template := self._primitive(name):
                return self._apply(template, arguments)
            case ast.Call(function, arguments, []):
                words = ", ".join(f"i64 {self._value(argument)}" for argument in arguments)
                return self._emit(f"call i64 {self._pointer(function)}({words})")
        return self._emit(f"load i64, ptr {self._place(e)}")

    def _primitive(self, name: str) -> str | None:
        """Return the IR template of the primitive `name`, if it is one."""
        found = self._scope.get(name, _BUILTINS.get(name))
        found = found[self._architecture] if isinstance(found, dict) else found
        return found if isinstance(found, str) else None

    def _apply(self, template: str, arguments: list[ast.expr]) -> str:
        first = self._place if "ptr {0}" in template else self._value
        result = self._emit(template.format(first(arguments[0]), *map(self._value, arguments[1:])))
        if template == stack:
            return self._emit(f"ptrtoint ptr {result} to i64")
        if template == atomic_swap_if:
            return self._emit(f"extractvalue {{ i64, i1 }} {result}, 0")
        return result

    def _pointer(self, e: ast.expr) -> str:
        """Return the value of `e` as a pointer."""
        match e:
            case ast.Attribute(ast.Name("C"), name):
                self.used[f"@{name}"] = None
                return f"@{name}"
            case ast.Name(name) if name not in self._variables:
                self.used[name] = None
                return f"@opkiln_{name}"
        return self._emit(f"inttoptr i64 {self._value(e)} to ptr")

    def _place(self, e: ast.expr) -> str:
        """Return a pointer to where `e` is stored."""
        match e:
            case ast.Name(name):
                self._variables[name] = None
                return f"%{name}"
            case ast.Attribute(base, field):
                offset = self._offsets[field]
                return self._emit(f"getelementptr i8, ptr {self._pointer(base)}, i64 {offset}")
            case ast.Subscript(base, index):
                start, words = self._pointer(base), self._value(index)
                return self._emit(f"getelementptr i64, ptr {start}, i64 {words}")
        raise SyntaxError(f"cannot translate {ast.unparse(e)}")

    def _store(self, target: ast.expr, value: str) -> None:
        self._lines.append(f"store i64 {value}, ptr {self._place(target)}")

    def _emit(self, instruction: str) -> str:
        self._lines.append(f"%v.{len(self._lines)} = {instruction}")
        return f"%v.{len(self._lines) - 1}"
