"""The arguments that `build` and `tune` share, checked and read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkiln.dsl.errors import ArgumentTypeError, UnsupportedError
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.te.reader import Extern, read_pieces
from opkiln.dsl.te.trace import Shape, check_shapes, name_of, trace
from opkiln.schedules.interface.limits import Limits
from opkiln.targets.registry import resolve
from opkiln.targets.target import Compiled, Target
from opkiln.tools.kernel import Kernel, kernel_of
from opkiln.tools.operands import snapshot_constants
from opkiln.tools.policy import Policy, Strategy
from opkiln.tools.request import BUILDING, Request


@dataclass(frozen=True)
class Order:
    name: str
    shapes: tuple[Shape, ...]
    graph: Graph
    pieces: Sequence[Graph | Extern]  # the graph alone, unless it has te.extern stages
    single: bool
    constants: Mapping[int, np.ndarray]
    target: Target
    strategy: Strategy
    limits: Limits

    @staticmethod
    def of(
        fn: Callable[..., Any],
        shapes: Any,
        dtypes: Any,
        attrs: Any,
        constants: Any,
        target: Any,
        policy: Any,
    ) -> "Order":
        resolved, policy = resolve(target), Policy() if policy is None else policy
        if not isinstance(policy, Policy):
            raise ArgumentTypeError(f"policy is {policy!r}; it must be an opkiln.Policy or None")
        limit, strategy = policy.workspace_limit, policy.strategy
        limits = Limits(limit and int(limit), policy.winograd, Strategy.REPRODUCIBLE in strategy)
        declaration, checked = trace(fn, shapes, dtypes, attrs), check_shapes(shapes)
        fixed = snapshot_constants(constants, declaration, checked)
        with BUILDING:
            graph, pieces = read_pieces(declaration)
        single = declaration.single
        return Order(name_of(fn), checked, graph, pieces, single, fixed, resolved, strategy, limits)

    @property
    def externs(self) -> list[Extern]:
        return [piece for piece in self.pieces if isinstance(piece, Extern)]

    @property
    def label(self) -> str:
        inputs = zip(self.graph.inputs, self.shapes, strict=True)
        return f"{self.name}({', '.join(f'{t.dtype}{list(shape)}' for t, shape in inputs)})"

    def refuse_externs(self, purpose: str) -> None:
        if self.externs:
            raise UnsupportedError(
                f"{self.name} has the te.extern stage {self.externs[0].name}, so it cannot "
                f"{purpose}; build the stages before and after that one as operators of their own"
            )

    def request(self) -> Request:
        self.refuse_externs("be tuned")
        with BUILDING:
            return Request.of(self.graph, frozenset(self.constants), self.target, self.limits)

    def kernel(self, request: Request, config: str | None, *, is_measured: bool = False) -> Kernel:
        """A plan that `is_measured` is not reproducible: the same call may come to another."""
        with BUILDING:
            image, program = request.compile(config)
            image = replace(image, reproducible=False) if is_measured else image
            return kernel_of(self.target, Compiled(image, self.constants, self.single, program))
