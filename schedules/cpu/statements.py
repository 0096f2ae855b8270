"""What the CPU rules produce and the emitter consumes: loops over nests of flat writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import FALSE, ONE, TRUE, Expr, Tensor
from opkiln.dsl.ir.graph import Stage
from opkiln.schedules.interface.instructions import Instruction

# Groups. In a plan of so many, equal ones are planned once and `explain` opens with a summary.
LONG_PLAN = 12


@dataclass(frozen=True)
class Prefetch:
    """A prefetch with each vector read from `beside`, of `tensor` at that offset plus `ahead`."""

    beside: Tensor
    tensor: Tensor
    ahead: Expr
    into_l1: bool = False  # else into L2
    # If given, there is one prefetch for so many elements, at `offset // every * pace + ahead`.
    every: int | None = None
    pace: Expr = ONE
    # How far the reads move in an iteration of each loop. What the last one read is not asked for.
    strides: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Tiles:
    """The data of `Op.TILES`: so many of an instruction's tiles of totals, held in registers.

    At the left address, each row has `words`. At the right one, each of the columns in turn has
    `packed_words`, and that repeats until they too have `words`. The totals are written row-major.
    """

    instruction: Instruction
    rows: int
    columns: int

    @property
    def words(self) -> int:
        return self.instruction.depth * itemsize(self.instruction.left) // 4

    @property
    def packed_words(self) -> int:
        return self.instruction.packed * itemsize(self.instruction.left) // 4


@dataclass(frozen=True)
class Nest:
    """A perfect loop nest that carries out `writes` at every point of `axes`."""

    axes: tuple[Expr, ...]
    writes: tuple[Expr, ...]
    # A variable over the lanes of a vector. Either `vector` is split by it, or reductions are.
    lane: Expr | None = None
    vector: Expr | None = None
    # Copies of the body that are jammed together, by axis; in whole vectors for `vector`.
    unroll: dict[Expr, int] = field(default_factory=dict)
    prefetches: tuple[Prefetch, ...] = ()
    is_nontemporal: bool = False  # its stores bypass the caches
    splits_borders: bool = True  # else the code stays small, and tests every condition
    # A condition on the sizes, and a quicker nest of the same values for where it holds.
    shortcut: tuple[Expr, "Nest"] | None = None
    steps: int = 1  # of an innermost reduction, which one iteration takes one after another
    is_register_tile: bool = False


@dataclass(frozen=True)
class Loop:
    axis: Expr
    body: tuple["Statement", ...]
    is_parallel: bool = False


@dataclass(frozen=True)
class When:
    condition: Expr
    body: tuple["Statement", ...]
    description: str  # the condition in words
    is_rare: bool = False


@dataclass(frozen=True)
class Let:
    """The body, with `variable` standing for `value`, which must lie in that variable's range."""

    variable: Expr
    value: Expr
    body: tuple["Statement", ...]


Statement = Nest | Loop | When | Let


@dataclass
class GroupPlan:
    """The steps that compute one group of stages, and the remarks on them for `explain`."""

    stages: Sequence[Stage]
    remarks: list[str] = field(default_factory=list)
    steps: list[list[Statement]] = field(default_factory=list)
    setup: list[list[Statement]] = field(default_factory=list)  # run once, at build time
    rule: str = ""
    # If the steps are an earlier group's: this group's tensor for each of that one's.
    renamed: dict[Tensor, Tensor] = field(default_factory=dict)

    def own(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.renamed.get(tensor, tensor) for tensor in tensors]


@dataclass
class Plan:
    constants: set[Tensor]  # known at build time
    scratch: set[Tensor] = field(default_factory=set)  # each thread has its own, for one task
    groups: list[GroupPlan] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # on no group, for `explain`

    def shared_tensors(self, step: Sequence[Statement]) -> list[Tensor]:
        return [tensor for tensor in tensors_of(step) if tensor not in self.scratch]


def loops(
    axes: Sequence[Expr], body: Sequence[Statement], *, parallel: bool = False
) -> list[Statement]:
    statements = list(body)
    for axis in reversed(axes):
        statements = [Loop(axis, tuple(statements), parallel)]
    return statements


def when(condition: Expr, body: Sequence[Statement], description: str) -> list[Statement]:
    if condition is FALSE or not body:
        return []
    return list(body) if condition is TRUE else [When(condition, tuple(body), description)]


def tasks_of(step: Sequence[Statement]) -> tuple[list[Expr], Sequence[Statement]]:
    """Return a step's outermost parallel axes, which make its tasks, and the body of one task."""
    axes = []
    while len(step) == 1 and isinstance(loop := step[0], Loop):
        if not loop.is_parallel or loop.axis.extent.free:
            break
        axes.append(loop.axis)
        step = loop.body
    return axes, step


def tensors_of(statements: Sequence[Statement]) -> list[Tensor]:
    """Return the tensors that `statements` write or read, in a fixed order."""
    found: dict[Tensor, None] = {}
    for statement in statements:
        if isinstance(statement, Nest):
            roots = [*statement.writes, *(axis.extent for axis in statement.axes)]
            hinted = (hint.tensor.base or hint.tensor for hint in statement.prefetches)
            found.update(dict.fromkeys(hinted))
            found.update(dict.fromkeys(t for write in statement.writes for t in write.data))
        else:
            roots = [_head_of(statement)]
            found.update(dict.fromkeys(tensors_of(statement.body)))
        reads = frozenset[Tensor]().union(*(root.reads for root in roots))
        found.update(dict.fromkeys(sorted(reads, key=lambda tensor: tensor.serial)))
    return list(found)


def _head_of(statement: Loop | When | Let) -> Expr:
    if isinstance(statement, Loop):
        return statement.axis.extent
    return statement.condition if isinstance(statement, When) else statement.value


def nests_of(statements: Sequence[Statement]) -> Iterator[Nest]:
    for statement in statements:
        if not isinstance(statement, Nest):
            yield from nests_of(statement.body)
        elif statement.shortcut:
            yield from (statement, *nests_of([statement.shortcut[1]]))
        else:
            yield statement
