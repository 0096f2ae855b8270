"""`torch.compile(model, backend="opkiln")`.

AOTAutograd gives a graph with no changes in place for each pass. Each run of nodes that opkiln can
declare becomes one kernel, and PyTorch runs the rest.
"""

import functools
import logging
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.fx.node import map_arg

from opkiln.dsl.errors import Error
from opkiln.tools.models.pytorch.graph import (
    Spec,
    decompositions_from,
    describe,
    function_of,
    is_size,
    kind_of,
    spec_of,
)
from opkiln.tools.models.pytorch.segments import Segment, is_view

_log = logging.getLogger("opkiln")


def backend(module: Any, examples: Sequence[Any]) -> Any:
    return aot_autograd(
        fw_compiler=_compile,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=_decompositions(),
    )(module, examples)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    return decompositions_from(core_aten_decompositions())


def _compile(module: Any, examples: Sequence[Any]) -> Any:
    describe(module.graph.nodes)
    splitter = _Splitter(module.graph)
    compiled = torch.fx.GraphModule(module, splitter.rewritten())
    for reason, count in splitter.reasons.items():
        _log.warning("opkiln leaves %d node%s to PyTorch: %s", count, "s" * (count > 1), reason)
    return make_boxed_func(compiled.forward)


def _is_passing(node: Any) -> bool:
    """Return whether a node costs nothing, so that it is repeated wherever it is needed."""
    is_call = node.op == "call_function" and not node.is_impure()
    return is_call and (is_size(node) or is_view(node))


class _Splitter:
    def __init__(self, graph: Any) -> None:
        self._old, self._new = graph, torch.fx.Graph()
        self._made: dict[Any, Any] = {}  # the new graph's node for each of the old one's
        self._verdicts: dict[Any, str | None] = {}
        self.reasons = Counter[str]()
        # Where each symbol's value is found: an input, and which of its axes if it is a tensor.
        self._sources: dict[Any, tuple[Any, int | None]] = {}
        self._hints: dict[Any, int] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape) if torch.is_tensor(value) else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.hint is not None:
                    self._sources[size.node.expr] = node, axis
                    self._hints[size.node.expr] = size.node.hint

    def rewritten(self) -> Any:
        run: dict[Any, None] = {}
        for node in self._old.nodes:
            if _is_passing(node):
                continue
            if node.target is operator.getitem:
                is_ours = node.args[0] in run
            else:
                is_ours = node.op == "call_function" and self._is_supported(node)
            if is_ours:
                run[node] = None
                run |= {user: None for user in node.users if user.target is operator.getitem}
            elif node not in self._made and not (
                node.target is operator.getitem and node.args[0] not in self._made
            ):
                has_effects = node.op == "call_function" and node.is_impure(impure_random=False)
                if node.op == "output" or has_effects or self._waits(node, run):
                    self._launch(list(run))
                    run = {}
                self._copy(node)
        return self._new

    def _waits(self, node: Any, run: Any) -> bool:
        sources = node.all_input_nodes
        return any(x in run or (_is_passing(x) and self._waits(x, run)) for x in sources)

    def _copy(self, node: Any) -> Any:
        if node not in self._made:
            self._made[node] = self._new.node_copy(node, self._copy)
        return self._made[node]

    def _launch(self, run: list[Any]) -> None:
        """Add a call of the kernel for `run`, or else its nodes as they are."""
        own = set(run)

        def is_needed(node: Any) -> bool:
            return any(is_needed(u) if _is_passing(u) else u not in own for u in node.users)

        if not (outputs := [n for n in run if type(spec_of(n)) is Spec and is_needed(n)]):
            return
        try:
            segment = Segment(run, outputs, self._hints)
            segment.build()
        except Error as error:
            self.reasons[f"they could not be built: {error}"] += len(run)
            for node in run:
                self._copy(node)
            return
        given = [*map(self._copy, segment.inputs), *map(self._size, segment.symbols)]
        results = self._new.call_function(segment, tuple(given))
        for position, node in enumerate(outputs):
            self._made[node] = self._new.call_function(operator.getitem, (results, position))

    def _size(self, symbol: Any) -> Any:
        node, axis = self._sources[symbol]
        made = self._copy(node)
        return made if axis is None else self._new.call_method("size", (made, axis))

    def _is_supported(self, node: Any) -> bool:
        """Try to declare a node alone, once for each kind of call."""
        key = node.target, repr(map_arg((node.args, node.kwargs), spec_of))
        if key not in self._verdicts:
            self._verdicts[key] = self._objection(node)
        if objection := self._verdicts[key]:
            self.reasons[objection] += 1
        return not objection

    def _objection(self, node: Any) -> str | None:
        if function_of(node) is None:
            return f"{kind_of(node)}: this operator is not supported"
        if node.target.overloadpacket in (torch.ops.aten.sort, torch.ops.aten.topk):
            return f"{kind_of(node)}: PyTorch's own is usually faster"
        parts = [user for user in node.users if user.target is operator.getitem]
        outputs = [y for y in (node, *parts) if type(spec_of(y)) is Spec]
        specs = (spec_of(x) for x in (*outputs, *node.all_input_nodes))
        if others := {spec.device for spec in specs if type(spec) is Spec} - {"cpu"}:
            return f"{kind_of(node)}: the backend takes dense tensors on a CPU, not {min(others)}"
        if not outputs or not all(
            type(spec_of(x)) is Spec or is_size(x) for x in node.all_input_nodes
        ):
            return f"{kind_of(node)}: it takes or gives something that is no tensor"
        try:
            Segment([node, *parts], outputs, self._hints).check()
        except Error as error:
            return str(error).splitlines()[-1].strip()
        return None
