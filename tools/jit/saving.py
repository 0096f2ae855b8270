"""Choose what a forward pass saves, by a minimum cut between it and the backward pass.

Each forward tensor that the backward pass needs is saved, or else computed again from others that
are then needed in turn. The cut finds the cheapest way, in estimated cycles.
"""

import contextlib
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

from tvm import te

from opkiln.dsl.autodiff.joint import JointPass, Label
from opkiln.dsl.autodiff.saving import blank_heads
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import Error
from opkiln.dsl.ir.expr import Tensor, walk
from opkiln.dsl.ir.graph import Stage, needed_stages
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Dtypes, Op
from opkiln.dsl.ir.recurrences import in_units, stages_of
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.process import room_to_recurse
from opkiln.dsl.te.trace import as_outputs, declaring, trace
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.costs import cost, size_in_bytes
from opkiln.tools.jit.chooser import Dynamic
from opkiln.tools.runtime.caller import Shapes

# These figures are rough estimates.
_OPERATIONS_PER_CYCLE = 16
_IN_REGISTER_TILES = 4  # times as many, in a contraction
_BYTES_PER_CYCLE = 4  # to or from memory
_PER_TENSOR = 20_000  # cycles to allocate one and hand it over
# Memory is dearer than the time to fill it, once a tensor is larger than every input and output.
_OUTGROWN = 8
_HUGE_BYTES, _HUGE_RATIO = 32 << 20, 2  # beyond both, against the inputs and outputs: never saved
_NEARLY, _UNNOTICED = 1.1, 300_000  # a ratio and cycles that are not worth a build
_EXTERN_CYCLES = 1 << 50  # its cost is unknown


class Cuts:
    """The choices for a function with the same stages and dtypes, as the sizes of its inputs vary.

    Each choice takes kernels of its own, so those after the first are made to last.
    """

    def __init__(self, fn: Callable[..., Any], first: Shapes, dynamic: Dynamic) -> None:
        self._fn, self._first = fn, first
        self._varied = {(i, j) for i, names in dynamic.items() for j, n in enumerate(names) if n}
        self._by_scale: dict[tuple[int, ...], tuple[Label, ...]] = {}

    def labels(
        self, shapes: Shapes, dtypes: Sequence[str], wrt: Sequence[int]
    ) -> tuple[Label, ...]:
        sizes = {(i, j): int(n) for i, shape in enumerate(shapes) for j, n in enumerate(shape)}
        self._varied |= {(i, j) for (i, j), size in sizes.items() if size != self._first[i][j]}
        if not (growing := {size for axis, size in sizes.items() if axis in self._varied}):
            return labels_to_save(self._fn, shapes, dtypes, wrt)
        # Sizes within a factor of two share a choice, as making one takes a while.
        scale = tuple(size.bit_length() for size in sizes.values())
        is_ambiguous = any(n in growing for axis, n in sizes.items() if axis not in self._varied)
        if is_ambiguous and self._by_scale:  # what grows cannot be told from its sizes
            return self._by_scale.get(scale, next(reversed(self._by_scale.values())))
        if scale not in self._by_scale:
            outlook = _Outlook(growing, list(dict.fromkeys(self._by_scale.values())))
            self._by_scale[scale] = labels_to_save(self._fn, shapes, dtypes, wrt, outlook)
        return self._by_scale[scale]


class _Outlook(NamedTuple):
    growing: Set[int]  # the present sizes of the axes that vary
    built: Sequence[Sequence[Label]]  # earlier choices, one of which is kept if nearly as good

    def degree(self, tensor: Tensor) -> int:
        return sum(typical(size) in self.growing for size in tensor.shape)


def labels_to_save(
    fn: Callable[..., Any],
    shapes: Shapes,
    dtypes: Sequence[str],
    wrt: Sequence[int],
    outlook: _Outlook | None = None,
) -> tuple[Label, ...]:
    """Return the tensors of `fn` that are best saved, for the gradients of the inputs `wrt`."""
    labels = list[Label]()

    def probe(*tensors: te.Tensor) -> Any:
        outputs = as_outputs(fn, fn(*tensors))
        with room_to_recurse(), declaring(None):
            joint = JointPass(list(outputs), [tensors[position] for position in wrt])
            heads = blank_heads(outputs)
            gradients = joint.reader.read(joint.gradients(heads))
            ends = joint.reader.read([*tensors, *outputs])
            given = joint.reader.read(filter(_is_given, heads))
            labels.extend(_cut(joint, gradients, given, ends, outlook))
        return outputs

    # If there is no gradient, the backward pass will say why, should it ever run.
    with contextlib.suppress(Error):
        trace(probe, [tuple(map(int, shape)) for shape in shapes], dtypes)
    return tuple(labels)


def _is_given(head: te.Tensor | None) -> bool:
    return head is not None


def _cut(
    joint: JointPass,
    gradients: Sequence[Tensor],
    heads: Sequence[Tensor],
    ends: Sequence[Tensor],
    outlook: _Outlook | None,
) -> Sequence[Label]:
    stages, late = needed_stages(joint.stages, gradients), set(heads)
    externs = {t for stage in joint.forward if joint.reader.extern_of(stage) for t in stage.outputs}
    for together in map(stages_of, in_units(stages)):
        if any(not late.isdisjoint(stage.reads) for stage in together):
            late.update(tensor for stage in together for tensor in stage.outputs)
    early = [stage for stage in stages if late.isdisjoint(stage.outputs)]
    cycles = [_cycles(s) if externs.isdisjoint(s.outputs) else _EXTERN_CYCLES for s in early]
    built = outlook.built if outlook else ()
    if sum(cycles) <= _PER_TENSOR and not any(built):
        return []
    import networkx  # PyTorch brings it, and importing it takes longer than a small build

    network, fixed = networkx.DiGraph(), _compared(stages, late)
    network.add_nodes_from(["backward", "forward"])
    network.add_edges_from(
        ("backward", tensor)
        for s in stages
        if s not in early
        for tensor in _in_order(s.reads - late)
    )
    for stage, own in zip(early, cycles, strict=True):
        network.add_edge(stage, "forward", capacity=own)
        network.add_edges_from((stage, tensor) for tensor in _in_order(stage.reads))
        for tensor in stage.outputs:
            label = None if tensor in fixed else joint.labels.get(tensor)
            price = _price(tensor, ends, outlook) if label else None
            # The forward pass would not have computed an aid, but has its operands at hand.
            extra = own // 2 if label and label.aid is not None else 0
            network.add_edge(
                tensor, stage, **({} if price is None else {"capacity": price + extra})
            )
    for tensor in joint.reader.placeholders:
        network.add_edge(tensor, "forward", capacity=size_in_bytes(tensor) // _BYTES_PER_CYCLE)
    least, (needed, _) = networkx.minimum_cut(network, "backward", "forward")
    savable = {
        joint.labels[t]: (t, s) for s in early for t in s.outputs if "capacity" in network[t][s]
    }
    for choice in (choice for choice in built if savable.keys() >= set(choice)):
        forced, paid = network.copy(), 0
        for label, edge in savable.items():
            price = forced.edges[edge].pop("capacity")
            if label in choice:
                forced.edges[edge]["capacity"], paid = 0, paid + price
        total = paid + networkx.minimum_cut_value(forced, "backward", "forward")
        if total <= _NEARLY * least + _UNNOTICED:
            return choice
    reached = networkx.descendants(network.subgraph(needed), "backward")
    return [joint.labels[t] for s in early if s not in needed for t in s.outputs if t in reached]


def _in_order(tensors: Set[Tensor]) -> list[Tensor]:
    return sorted(tensors, key=lambda tensor: tensor.serial)


def _cycles(stage: Stage) -> int:
    if all(value.op is Op.LOAD for value in stage.values):
        return 0
    rate = _OPERATIONS_PER_CYCLE * (_IN_REGISTER_TILES if is_contraction(stage) else 1)
    return volume(stage.axes) * cost(stage.values) // rate


def _price(tensor: Tensor, ends: Sequence[Tensor], outlook: _Outlook | None) -> int | None:
    """Return the cycles that saving `tensor` is taken to cost, or None if it is out of question."""
    size, sizes = size_in_bytes(tensor), list(map(size_in_bytes, ends))
    if size > max(_HUGE_BYTES, _HUGE_RATIO * sum(sizes)):
        return None
    will_outgrow = outlook and outlook.degree(tensor) > max(map(outlook.degree, ends))
    moving = 2 * size // _BYTES_PER_CYCLE * (_OUTGROWN if will_outgrow or size > max(sizes) else 1)
    return moving if outlook else moving + _PER_TENSOR  # which larger sizes would not notice


def _compared(stages: Sequence[Stage], late: Set[Tensor]) -> set[Tensor]:
    """Return the tensors that must not be saved, as in `x == x.amax()` where x is a sum.

    Two kernels may round a sum differently, so both sides must come from one computation of it.
    """
    behind: dict[Tensor, frozenset[Tensor]] = {}  # each tensor with all that it is made from
    sums, fixed = set[Tensor](), set[Tensor]()

    def sources(reads: Set[Tensor]) -> frozenset[Tensor]:
        return frozenset[Tensor]().union(*(behind.get(t, ()) for t in reads if t not in late))

    for stage in stages:
        behind |= {tensor: sources(stage.reads) | {tensor} for tensor in stage.outputs}
        if stage.values[0].op is Op.RESULT and stage.values[0].dtype in FLOATS:
            is_exact = Reduction.of(stage.values[0]).reducer.kind in (Op.MAX, Op.MIN)
            sums.update(() if is_exact else stage.outputs)
        for e in walk(*stage.values):
            if e.op.row.dtypes is Dtypes.COMPARE and e.args[0] is not e.args[1]:
                a, b = (sources(side.reads) for side in e.args)
                shared = a & b & sums
                fixed |= {t for t in a ^ b if not shared.isdisjoint(behind[t])}
    return fixed
