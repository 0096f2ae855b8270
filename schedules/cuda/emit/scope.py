"""A block of statements being written. Each value is computed once, as far out as it can be."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from opkiln.dsl.dtypes import HALVES, itemsize
from opkiln.dsl.ir.expr import Expr, Tensor, Token
from opkiln.schedules.lowering.tir import Value


@dataclass(frozen=True)
class Environment:
    """What all the scopes of one kernel share."""

    buffers: Mapping[Tensor, Any]
    dimensions: Mapping[str, Value]
    mutable: frozenset[Tensor]  # what is read from these is good for one statement
    private: frozenset[Tensor]
    compute: Callable[["Scope", Expr], Value]


class Scope:
    def __init__(
        self,
        shared: Environment,
        parent: "Scope | None",
        bound: Mapping[Token, Value],
        *,
        is_guarded: bool = False,
    ) -> None:
        self.shared, self.parent, self.bound, self.is_guarded = shared, parent, bound, is_guarded
        self.statements: list[Any] = []
        self.known: dict[Expr, Any] = {}

    def child(self, bound: Mapping[Token, Value], *, is_guarded: bool = False) -> "Scope":
        """Return a nested scope. Nothing is hoisted out of one that `is_guarded`."""
        return Scope(self.shared, self, bound, is_guarded=is_guarded)

    def lookup(self, token: Token) -> Value:
        if token in self.bound or not self.parent:
            return self.bound[token]
        return self.parent.lookup(token)

    def _reach(self, e: Expr) -> Iterator["Scope"]:
        """Yield the scopes in which `e` has the value that it has here, from this one outwards."""
        scope = self
        yield scope
        if e.reads.isdisjoint(self.shared.mutable):
            while scope.parent and e.free.isdisjoint(scope.bound):
                scope = scope.parent
                yield scope

    def home(self, e: Expr) -> "Scope":
        """Return the scope that has computed `e`, or else the one that should."""
        scopes = list(self._reach(e))
        guarded = next((scope for scope in scopes if scope.is_guarded), scopes[-1])
        return next((scope for scope in scopes if e in scope.known), guarded)

    def value(self, e: Expr) -> Value:
        home = self.home(e)
        if e not in home.known:
            home.known[e] = home.bind(self.shared.compute(home, e))
        return home.known[e]

    def bind(self, value: Value) -> Value:
        if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        name = tirx.Var("v", value.ty)
        self.statements.append(tirx.Bind(name, value))
        return name

    def allocate(self, name: str, size: int, dtype: str, space: str, alignment: int = 0) -> Any:
        options = {"scope": space, "data_alignment": alignment or itemsize(dtype), "layout": None}
        buffer = tirx.decl_buffer((number(size),), memory_type(dtype), name, **options)
        self.statements.append(tirx.AllocBuffer(buffer))
        return buffer

    def end_statement(self) -> None:
        self.known = {
            e: v for e, v in self.known.items() if e.reads.isdisjoint(self.shared.mutable)
        }


def register_type(dtype: str) -> str:
    """Return the type that holds `dtype`. Half types are only stored, so they are held as bits."""
    return "uint16" if dtype in HALVES else dtype


def memory_type(dtype: str) -> str:
    return "uint8" if dtype == "bool" else register_type(dtype)


def number(value: Any, dtype: str = "int32") -> Value:
    return tirx.const(value, dtype)


def convert(value: Value, dtype: str) -> Value:
    return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)


def call(dtype: str, function: str, *arguments: Value) -> Value:
    return tirx.call_extern(dtype, function, *arguments)
