"""Products by instructions on two-dimensional tiles: AMX's registers, or Arm's vectors of 2 x 2."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx

from opkiln.dsl.ir.expr import Expr, Tensor, find, integer, node, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.values import const
from opkiln.schedules.cpu.emit import dots, tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.cpu.statements import Tiles
from opkiln.schedules.interface.instructions import Instruction
from opkiln.schedules.lowering.memory import fetch, write
from opkiln.schedules.lowering.tir import Value

# What ldtilecfg reads: palette 1, and eight registers of 16 rows of 64 bytes.
AMX_CONFIG = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
_LEFT, _RIGHT = 4, 6  # the first of AMX's registers for each operand; the totals come before


class _Tile(NamedTuple):
    """What one register holds: rows of 32-bit cells, `stride` cells apart."""

    tensor: Tensor
    start: Expr
    stride: Expr

    def offset(self, row: Expr | int, cell: Expr | int) -> Expr:
        return self.start + self.stride * row + cell


@dataclass(frozen=True)
class Product:
    """A sum over `step` of each left tile times each right one. See `Tiles` for the layouts."""

    instruction: Instruction
    step: Expr
    left: list[_Tile]
    right: list[_Tile]
    totals: dict[tuple[int, int], _Tile]
    adds: bool  # to what the totals hold already

    @classmethod
    def of(cls, effect: Expr) -> "Product | None":
        if effect.op is not Op.WRITE or not (found := find(Op.TILES, effect)):
            return None
        (term,), (target,) = found, effect.data
        held: Tiles = term.data
        row, (left, right), pitch = held.instruction, term.args, target.shape[-1]
        lefts = [left.args[0] + i * row.rows * held.words for i in range(held.rows)]
        width = row.columns * held.packed_words
        rights = [right.args[0] + j * width for j in range(held.columns)]
        steps = [k for e in find(Op.REDUCE, effect) for k in Reduction.of(e).axes]
        return cls(
            row,
            steps[0] if steps else variable("step", 1),
            [_Tile(left.data, start, integer(held.words)) for start in lefts],
            [_Tile(right.data, start, integer(held.columns * width)) for start in rights],
            {
                (i, j): _Tile(
                    target, effect.args[0] + pitch * (i * row.rows) + j * row.columns, pitch
                )
                for i, j in itertools.product(range(held.rows), range(held.columns))
            },
            target in effect.reads,
        )

    def emit(self, outside: Scope) -> None:
        scope, counter = outside.child(), tirx.Var("step", "int64")
        inside = scope.child({self.step.data: counter})
        unit = _Amx() if _is_amx(self.instruction) else _Vectors()
        for place, tile in enumerate(self.totals.values()):
            unit.start(scope, place, tile if self.adds else None)
        for place, (i, j) in enumerate(self.totals):
            if j == 0:
                unit.load(inside, _LEFT, i, self.left[i])
            if i == 0:
                unit.load(inside, _RIGHT, j, self.right[j])
            unit.multiply(inside, self.instruction, place, i, j)
        count = scope.value(self.step.extent)
        scope.statements.append(tir.loop(counter, tir.number(0), count, inside.statements))
        for place, tile in enumerate(self.totals.values()):
            unit.store(scope, place, tile)
        outside.statements += scope.statements

    def by_elements(self) -> tuple[list[Expr], list[Expr]]:
        """Return the axes and writes of the stand-in, which reads the same tiles."""
        row, held = self.instruction, Tiles(self.instruction, 1, 1)
        r, c, k = variable("r", row.rows), variable("c", row.columns), variable("k", held.words)
        side, writes = held.packed_words, []
        for (i, j), total in self.totals.items():
            a = fetch(self.left[i].tensor, self.left[i].offset(r, k))
            b = fetch(self.right[j].tensor, self.right[j].offset(k // side, c * side + k % side))
            term = node(Op.DOT, row.total, (a, b, const(0, row.total)), row)
            value, place = reduce(Op.ADD, term, [self.step, k]), total.offset(r, c)
            value = fetch(total.tensor, place) + value if self.adds else value
            writes.append(write(total.tensor, place, value))
        return [r, c], writes


class _Amx:
    def start(self, scope: Scope, place: int, tile: _Tile | None) -> None:
        if tile is None:
            _amx(scope, "tilezero", _register(place))
        else:
            self.load(scope, 0, place, tile)

    def load(self, scope: Scope, first: int, place: int, tile: _Tile) -> None:
        _amx(scope, "tileloadd64", _register(first + place), *self._memory(scope, tile))

    def multiply(self, scope: Scope, row: Instruction, place: int, i: int, j: int) -> None:
        _amx(scope, row.name, *map(_register, (place, _LEFT + i, _RIGHT + j)))

    def store(self, scope: Scope, place: int, tile: _Tile) -> None:
        _amx(scope, "tilestored64", _register(place), *self._memory(scope, tile))

    @staticmethod
    def _memory(scope: Scope, tile: _Tile) -> tuple[Value, Value]:
        first = tirx.BufferLoad(scope.shared.buffers[tile.tensor], [scope.value(tile.start)])
        return tirx.address_of(first), scope.value(tile.stride * 4)


class _Vectors:
    """Tiles of four cells. An operand's lie side by side, and the totals' in two rows."""

    def __init__(self) -> None:
        self.totals: dict[int, tir.Slot] = {}
        self.operands: dict[tuple[int, int], Value] = {}

    def start(self, scope: Scope, place: int, tile: _Tile | None) -> None:
        rows = [self._run(scope, tile, row, 2) for row in (0, 1)] if tile else []
        first = tir.shuffle(rows, range(4)) if rows else tir.number(0, "int32", 4)
        self.totals[place] = scope.slot(first)

    def load(self, scope: Scope, first: int, place: int, tile: _Tile) -> None:
        self.operands[first, place] = self._run(scope, tile, 0, 4)

    def multiply(self, scope: Scope, row: Instruction, place: int, i: int, j: int) -> None:
        slot, left, right = self.totals[place], self.operands[_LEFT, i], self.operands[_RIGHT, j]
        scope.statements.append(slot.write(dots.call(scope, row, left, right, slot.value)))

    def store(self, scope: Scope, place: int, tile: _Tile) -> None:
        for row in (0, 1):
            half = tir.shuffle([self.totals[place].value], (2 * row, 2 * row + 1))
            cells = tir.ramp(scope.value(tile.offset(row, 0)), 2)
            buffer = scope.shared.buffers[tile.tensor]
            scope.statements.append(tirx.BufferStore(buffer, half, [cells]))

    @staticmethod
    def _run(scope: Scope, tile: _Tile, row: int, count: int) -> Value:
        cells = tir.ramp(scope.value(tile.offset(row, 0)), count)
        return scope.bind(tirx.BufferLoad(scope.shared.buffers[tile.tensor], [cells]))


@contextlib.contextmanager
def configured(scope: Scope, writes: Sequence[Expr]) -> Iterator[None]:
    """Hold AMX's registers for a nest that uses them. Other code may configure them otherwise."""
    is_needed = any(_is_amx(e.data.instruction) for e in find(Op.TILES, *writes))
    if is_needed:
        config = scope.slot(tir.numbers(AMX_CONFIG, "uint8"))
        _amx(scope, "ldtilecfg", tirx.address_of(config.value))
    yield
    if is_needed:
        _amx(scope, "tilerelease")


def _is_amx(row: Instruction) -> bool:
    return row.intrinsic is not None and "amx-tile" in row.features


def _register(number: int) -> Value:
    return tir.number(number, "int8")


def _amx(scope: Scope, name: str, *arguments: Any) -> None:
    call = tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *arguments)
    scope.statements.append(tirx.Evaluate(call))
