"""What the CUDA rules produce and the emitter consumes: kernels, as statements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opkiln.dsl.dtypes import HALVES, itemsize
from opkiln.dsl.ir.expr import Expr, Tensor, find, integer, node, variable, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.interface.gpu import BANKS_BYTES


@dataclass(frozen=True)
class Do:
    """Writes, atomics and calls. All their operands are computed before any takes effect."""

    effects: Sequence[Expr]


@dataclass(frozen=True)
class Loop:
    axis: Expr
    body: Sequence["Statement"]
    unrolled: bool = False


@dataclass(frozen=True)
class At:
    """A binding of `axis` to `position` for `body`, which is skipped past the axis's end."""

    axis: Expr
    position: Expr
    body: Sequence["Statement"]


@dataclass(frozen=True)
class When:
    condition: Expr
    body: Sequence["Statement"]


@dataclass(frozen=True)
class Barrier:
    pass


Statement = Do | Loop | At | When | Barrier


@dataclass
class Kernel:
    """A one-dimensional grid of one-dimensional blocks."""

    block: Expr
    thread: Expr
    body: list[Statement] = field(default_factory=list)
    shared: list[Tensor] = field(default_factory=list)
    private: list[Tensor] = field(default_factory=list)  # each thread's own
    is_reproducible: bool = True
    residents: int = 1  # blocks for which a multiprocessor's registers must suffice
    alignment: int = BANKS_BYTES  # of each shared array

    @classmethod
    def of(cls, blocks: Expr, threads: int) -> "Kernel":
        return cls(variable("block", blocks), variable("thread", threads))

    @property
    def threads(self) -> int:
        return self.thread.extent.data

    @property
    def shared_bytes(self) -> int:
        return sum(map(self.room_for, self.shared))

    def room_for(self, shared: Tensor) -> int:
        return -(-shared.shape[0].data * itemsize(shared.dtype) // self.alignment) * self.alignment

    def new_shared(self, name: str, size: int, dtype: str) -> Tensor:
        self.shared.append(Tensor(name, (integer(size),), dtype))
        return self.shared[-1]

    def new_private(self, name: str, size: int, dtype: str) -> Tensor:
        self.private.append(Tensor(name, (integer(size),), dtype))
        return self.private[-1]

    def written(self) -> list[Tensor]:
        roots = list(expressions_of(self.body))
        found = [tensor for e in find(Op.WRITE, *roots) for tensor in e.data]
        return list(dict.fromkeys([*found, *(e.data[0] for e in find(Op.ATOMIC, *roots))]))

    def buffers(self) -> list[Tensor]:
        """Return the tensors in global memory that the kernel touches."""
        roots = list(expressions_of(self.body))
        roots += [axis.extent for axis in find(Op.VAR, *roots)]
        used = {t for e in walk(*roots) for t in (*e.reads, *(e.data if e.op is Op.WRITE else ()))}
        ordered = sorted(used, key=lambda tensor: tensor.serial)
        own = {*self.shared, *self.private}
        return [t for t in dict.fromkeys([*ordered, *self.written()]) if t not in own]


@dataclass(frozen=True)
class Group:
    """The kernels that compute some stages, and the remarks on them for `explain`."""

    stages: Sequence[Stage]
    remarks: Sequence[str]
    kernels: Sequence[Kernel]


def expressions_of(statements: Sequence[Statement]) -> Iterator[Expr]:
    for statement in statements:
        if isinstance(statement, Do):
            yield from statement.effects
        elif not isinstance(statement, Barrier):
            yield statement.condition if isinstance(statement, When) else statement.axis
            yield from [statement.position] if isinstance(statement, At) else []
            yield from expressions_of(statement.body)


def tensor_of(access: Expr) -> Tensor:
    """Return the tensor of a fetch, or of a write to one tensor."""
    return access.data if access.op is Op.FETCH else access.data[0]


def address(tensor: Tensor, offset: Expr | int) -> Expr:
    return node(Op.ADDRESS, "handle", (integer(offset),), tensor)


def invoke(function: str, *arguments: Expr | int) -> Expr:
    """Return the call of a device function, which writes only to shared or private memory."""
    return node(Op.CALL, "void", tuple(map(integer, arguments)), function)


def storage_type(dtype: str) -> str:
    """Return the C++ type of an element in memory. Half types are held as bits."""
    plain = {"float32": "float", "float64": "double", "bool": "uint8_t"}
    return "uint16_t" if dtype in HALVES else plain.get(dtype, f"{dtype}_t")
