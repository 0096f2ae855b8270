"""The part of a scan that a task has at hand: a box of sequences, over one block of steps."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, node, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import transform
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import LINE, Builder
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.rules.vectorise.lanes import CACHE_WAY
from opkiln.schedules.cpu.statements import Let, Nest, Statement, loops


@dataclass(frozen=True)
class _Window:
    """A block's steps of a tensor, beside the `halo` steps that ran just before them."""

    scratch: Tensor
    halo: int
    first: int  # the row of the block's first step


class Frame:
    """Each of the scan's tensors that is not `stored` exists only in a window of scratch."""

    def __init__(
        self,
        builder: Builder,
        scan: Scan,
        cuts: Sequence[tiling.Cut],
        steps: int,
        stored: Set[Tensor],
    ) -> None:
        self.builder, self.scan, self.cuts = builder, scan, cuts
        halos = {t: halo for t, halo in scan.halos.items() if t not in stored and halo is not None}
        self.size, self.length = max([steps, *halos.values()]), scan.recurrence.length
        # With no steps there is still a block, for the readers.
        self.block = variable("block", index.maximum(index.ceildiv(self.length, self.size), 1))
        self.origin = self.block * self.size
        self.step = variable("t", index.minimum(self.size, self.length - self.origin))
        self.windows = {tensor: self._window(tensor, halo) for tensor, halo in halos.items()}

    def over_blocks(self, body: Sequence[Statement], is_reverse: bool) -> list[Statement]:
        number = variable("block", self.block.extent)
        value = number.extent - 1 - number if is_reverse else number
        return loops([number], [Let(self.block, value, tuple(body))])

    def cuts_by_dim(self, tensor: Tensor) -> dict[int, tiling.Cut]:
        pairs = zip(self.scan.sequences, self.cuts, strict=True)
        return {axis.dims[tensor]: cut for axis, cut in pairs}

    def in_windows(self, store: Store) -> list[Store]:
        """Redirect the accesses of `store` into the windows, with one store for each tensor."""

        def read(e: Expr) -> Expr | None:
            if e.op is not Op.LOAD or e.data not in self.windows:
                return None
            return node(Op.LOAD, e.dtype, self._moved(e.data, e.args), self.windows[e.data].scratch)

        values = transform(store.values, read)
        if self.windows.keys().isdisjoint(store.tensors):
            return [store.with_values(values)]
        return [
            Store((self.windows[t].scratch,), self._moved(t, store.indices), (value,), store.where)
            if t in self.windows
            else replace(store, tensors=(t,), values=(value,))
            for t, value in zip(store.tensors, values, strict=True)
        ]

    def carrying(self, tensors: Sequence[Tensor]) -> list[Statement]:
        """Return the nests that make a block's last steps the halo of the next."""
        nests = list[Statement]()
        for window in self._with_halos(tensors):
            (row, *rest), scratch = self._halo_axes(window), window.scratch
            source, target = (row + self.size, row) if window.first else (row, row + self.size)
            nests.append(
                self._copy([row, *rest], scratch, [target, *rest], scratch, [source, *rest])
            )
        return nests

    def checkpoints(self, tensors: Sequence[Tensor]) -> tuple[list[Statement], list[Statement]]:
        """Return the nests that keep each block's halo, and those that bring it back."""
        keeping, restoring = list[Statement](), list[Statement]()
        for window in self._with_halos(tensors):
            axes, scratch = self._halo_axes(window), window.scratch
            shape = [axis.extent for axis in (self.block, *axes)]
            kept = self.builder.new_scratch(f"{scratch.name}_checkpoints", shape, scratch.dtype)
            here = [axes[0] + (0 if window.first else self.size), *axes[1:]]
            keeping.append(self._copy(axes, kept, [self.block, *axes], scratch, here))
            restoring.append(self._copy(axes, scratch, here, kept, [self.block, *axes]))
        return keeping, restoring

    def _window(self, tensor: Tensor, halo: int) -> _Window:
        sizes: Mapping[int, Expr] = {d: cut.size for d, cut in self.cuts_by_dim(tensor).items()}
        shape = _staggered([sizes.get(dim, size) for dim, size in enumerate(tensor.shape)][1:])
        scratch = self.builder.new_scratch(tensor.name, [self.size + halo, *shape], tensor.dtype)
        return _Window(scratch, halo, halo if self.scan.directions[tensor] > 0 else 0)

    def _moved(self, tensor: Tensor, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        origins = {dim: cut.origin for dim, cut in self.cuts_by_dim(tensor).items()}
        origins[0] = self.origin - self.windows[tensor].first
        return tuple(position - origins.get(dim, ZERO) for dim, position in enumerate(indices))

    def _with_halos(self, tensors: Sequence[Tensor]) -> list[_Window]:
        windows = (self.windows[tensor] for tensor in tensors if tensor in self.windows)
        return [window for window in windows if window.halo and self.block.extent is not ONE]

    def _halo_axes(self, window: _Window) -> list[Expr]:
        rest = (variable("cell", size) for size in window.scratch.shape[1:])
        return [variable("row", window.halo), *rest]

    def _copy(
        self, axes: Sequence[Expr], to: Tensor, at: Sequence[Expr], of: Tensor, by: Sequence[Expr]
    ) -> Nest:
        store = Store.single(to, at, node(Op.LOAD, of.dtype, tuple(by), of))
        return nest.plan(self.builder.context, axes, store, tiles=[self.block])


def _staggered(shape: list[Expr]) -> list[Expr]:
    """Return the shape of a step, a line longer if successive steps would evict each other."""
    outer = next((dim for dim, size in enumerate(shape) if size is not ONE), None)
    if outer is None or index.product(shape) % (CACHE_WAY // 2) is not ZERO:
        return shape
    padding = index.ceildiv(LINE, index.maximum(index.product(shape[outer + 1 :]), 1))
    return [size + padding if dim == outer else size for dim, size in enumerate(shape)]
