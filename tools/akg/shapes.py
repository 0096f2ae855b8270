"""AKG's `input_shapes`: nested lists of shapes, whose extents may be TVM's variables."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tvm import ir, te, tirx

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError

# What scripts use of `akg.tvm` to make and inspect shapes, under the names that TVM had then.
tvm = SimpleNamespace(
    var=te.var,
    expr=SimpleNamespace(Var=tirx.Var, IntImm=tirx.IntImm),
    tensor=SimpleNamespace(Tensor=te.Tensor),
)


class Inputs:
    """An operator's tensors as one flat list, with a name for each run-time extent."""

    def __init__(self, input_shapes: Any, input_types: Any) -> None:
        if not isinstance(input_shapes, list | tuple):
            raise ArgumentTypeError(
                f"input_shapes is {input_shapes!r}; it must be a list of shapes"
            )
        is_list = isinstance(input_types, list | tuple)
        types = input_types if is_list else [input_types] * len(input_shapes)
        if len(types) != len(input_shapes):
            raise ArgumentError(
                f"input_types is {input_types!r}; it needs one entry for each of "
                f"{len(input_shapes)} input_shapes"
            )
        self.shapes: list[Any] = []
        self.dtypes: list[Any] = []
        self._groups: list[int | None] = []  # for each argument, the length of its list
        # By each expression's handle: within a declaration, its hash asks for its value.
        self._names: dict[int, str] = {}
        self._expressions = input_shapes  # keeps the handles alive
        for shape, dtype in zip(input_shapes, types, strict=True):
            nested = isinstance(shape, list | tuple) and any(
                isinstance(member, list | tuple) for member in shape
            )
            members = list(shape) if nested else [shape]
            self._groups.append(len(members) if nested else None)
            self.shapes += map(self._named, members)
            self.dtypes += dtype if isinstance(dtype, list | tuple) else [dtype] * len(members)

    def arguments(self, tensors: Sequence[te.Tensor]) -> list[Any]:
        """Return `tensors`, nested as the shapes were."""
        rest = iter(tensors)
        return [next(rest) if n is None else list(itertools.islice(rest, n)) for n in self._groups]

    def resolved(self, attribute: Any, tensors: Sequence[te.Tensor]) -> Any:
        """Return `attribute`, with each variable of the shapes as the extent that it has become."""
        if type(attribute) in (list, tuple):
            return type(attribute)(self.resolved(part, tensors) for part in attribute)
        if not ir.is_prim_expr(attribute) or attribute.__chandle__() not in self._names:
            return attribute
        name = self._names[attribute.__chandle__()]
        pairs = zip(tensors, self.shapes, strict=True)
        return next(tensor.shape[shape.index(name)] for tensor, shape in pairs if name in shape)

    def _named(self, shape: Any) -> Any:
        if not isinstance(shape, list | tuple):
            return shape
        return tuple(self._extent(e) if ir.is_prim_expr(e) else e for e in shape)

    def _extent(self, extent: Any) -> int | str:
        """Return a size or a name. A formula of variables becomes a dimension of its own."""
        if isinstance(extent, tirx.IntImm):
            return int(extent)
        if (handle := extent.__chandle__()) not in self._names:
            name = extent.name if isinstance(extent, tirx.Var) else "size"
            while name in self._names.values():  # two variables of one name are unrelated
                name += "_"
            self._names[handle] = name
        return self._names[handle]
